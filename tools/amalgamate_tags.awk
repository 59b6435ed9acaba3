# The part of amalgamate.sh that marks every function for src/core/flags.hpp, so that nobody has to by hand.
#
# Whatever stands in a function's body takes its name from that function, and needs no mark.
# tests/packaging/mixed_flags.sh finds what was missed.

# The end of a namespace has a comment, unless it holds a single declaration.
function track_namespace(path, i,    line) {
    line = text[path, i]
    while (line == "}" && i > 1 && code_of(text[path, --i]) !~ /\{$/) continue
    if (line ~ /^\} \/\/ namespace/ || (line == "}" && text[path, i] ~ /^namespace/)) namespace_depth--
    else if (line ~ /^namespace [^=]*\{$/) {
        gsub(/^namespace (.*::)?| \{$/, "", line)
        namespace_name[++namespace_depth] = line
    }
}

# Tells a function from its namesakes, as in "Tensor::from/3": its class or else its namespace, and how many parameters.
# `with_types` adds the classes among their types. That cannot serve for a template whose parameters stand among them.
function signature(owner, name, code, with_types,    path, count) {
    count = split((owner == "" ? namespace_name[namespace_depth] : owner) "::" name, path, "::")
    code = substr(code, index(code, path[count] "("))
    code = substr(code, index(code, "("))
    code = substr(code, 2, length(code) - length(after_brackets(code)) - 2)
    while (gsub(/<[^<>]*>|\([^()]*\)|\{[^{}]*\}/, "", code)) continue
    name = path[count - 1] "::" path[count] "/" (code == "" ? 0 : gsub(/,/, ",", code) + 1)
    gsub(/=[^,]*/, "", code)
    for (; with_types && match(code, /[A-Z][A-Za-z0-9]*/); code = substr(code, RSTART + RLENGTH))
        name = name " " substr(code, RSTART, RLENGTH)
    return name
}

# The function templates that have one name in all files under NABLA_SEPARATE.
function read_separate_names(path,    i, line, name) {
    load(path, "root")
    for (i = 1; i <= line_count[path]; i++) {
        track_namespace(path, i)
        line = text[path, i]
        if (!sub(/^ *NABLA_COMPILED_ONCE\(/, "", line)) continue
        name = function_head(line = line text[path, i + 1])
        sub(/.*[ *&]/, "", name)
        is_separate[signature("", name, line, 1)] = 1
        name = signature("", name, line, 0)
        is_separate[name] = is_unmet[name] = 1
    }
}

function finish_tags(    name) {
    for (name in is_unmet) fail("NABLA_COMPILED_ONCE names " name ", whose declaration was not recognized")
}

# The functions of the standard library that we have copies of.
function read_own_names(path,    i, line) {
    load(path, "root")
    for (i = 1; i <= line_count[path]; i++) {
        line = text[path, i]
        if (!sub(/^(NABLA_X\(|struct )/, "", line)) line = line ~ /^[A-Za-z]/ ? function_head(line) : ""
        sub(/(\)| :).*/, "", line)
        sub(/.* /, "", line)
        has_own_copy["std::" line] = 1
    }
}

function prepare_tags(    command, path) {
    OWN_STANDARD = "src/core/own_standard.hpp"
    read_own_names(OWN_STANDARD)
    command = "grep -rlE '^ *NABLA_COMPILED_ONCE' src"
    while ((command | getline path) > 0) read_separate_names(path)
    is_polymorphic["runtime_error"] = 1
}

function with_own_copies(line,    done, name) {
    if (line ~ /^ *\/\//) return line
    for (done = ""; match(line, /std::[a-z_0-9]+/); line = substr(line, RSTART + RLENGTH)) {
        name = substr(line, RSTART, RLENGTH)
        done = done substr(line, 1, RSTART - 1) (name in has_own_copy ? "NABLA_STD" substr(name, 4) : name)
    }
    return done line
}

# `scope` numbers the classes that are open, and the arrays below describe each.
function open_class(code, indent,    words, count, i) {
    scope++
    member_indent[scope] = indent + 4
    is_private[scope] = has_private_data[scope] = 0
    has_constructor[scope] = has_copy_or_move[scope] = has_destructor[scope] = 0
    sub(/\{.*/, "", code)
    gsub(/alignas\([^)]*\)|\[\[[a-z_]*\]\]|NABLA_TAG[A-Z_]*/, "", code)
    count = split(code, words, /[^A-Za-z0-9_]+/)
    class_name[scope] = words[2]
    for (i = 3; i <= count; i++) if (words[i] in is_polymorphic) is_polymorphic[words[2]] = 1
}

# Declares the special members that the compiler would have, since only a declaration can take a mark.
function special_members(    name, marks) {
    name = class_name[scope]
    if (name == "") return ""
    if (!has_constructor[scope]) marks = "NABLA_TAG_CONSTRUCTOR(" name ") "
    if (!has_copy_or_move[scope] && !has_destructor[scope]) marks = marks "NABLA_TAG_COPIES(" name ") "
    if (!has_destructor[scope] && !(name in is_polymorphic)) marks = marks "NABLA_TAG_DESTRUCTOR(" name ") "
    if (marks == "" || has_constructor[scope] || has_private_data[scope] || name in is_polymorphic) return marks
    return "NABLA_TAG_AGGREGATE(" substr(marks, 1, length(marks) - 1) ") "
}

# The mark for a declaration, or "". `code` is the end of `whole`.
function mark_for(whole, code,    head, name, owner, key) {
    head = function_head(code)
    if (head == "" && is_private[scope] && code !~ /^(static|using|friend|enum) /) has_private_data[scope] = 1
    if (head == "" || head ~ /^(using|typedef|extern|static_assert|return|case|NABLA_COMPILED_ONCE|NABLA_PRIMITIVE)( |$)/) return ""
    name = head
    sub(/.*[ \n*&]/, "", name)
    owner = class_name[scope]
    if (name == owner) has_constructor[scope] = 1
    else if (name == "~" owner) has_destructor[scope] = 1
    else if (name == head && name != "operator") return "" # a macro, or a deduction guide
    if (owner != "" && code ~ ("^[^(]*(" owner "|operator=)\\((const )?" owner "&&?( [a-z_]+)?\\)") &&
        (name == owner || name == "operator")) has_copy_or_move[scope] = 1

    # All files share a class's vtable, so other names for its entries would gain nothing.
    if (head ~ /(^| )virtual / || code ~ /^[^{]*\)[a-z ]* (override|final)/) is_polymorphic[owner] = 1
    else if (name !~ /NABLA_IMPLEMENTATION/ && whole !~ /template <>/) {
        if (head ~ /friend /) owner = ""
        key = signature(owner, name, code, whole ~ /NABLA_LAZY|template <class>/ || whole !~ /template </)
        if (!(key in is_separate)) return "NABLA_TAG "
        delete is_unmet[signature(owner, name, code, 0)]
        return "NABLA_TAG_UNLESS_SEPARATE "
    }
    return ""
}

# Marks the declaration that starts at line `first`, and returns the last line of its head.
function tag_declaration(path, first,    last, whole, code, mark, lines, i) {
    whole = text[path, last = first]
    while (code_of(text[path, last]) !~ /[{};]$/ && last < line_count[path]) whole = whole "\n" text[path, ++last]
    code = after_prefixes(whole)
    if (code ~ /^(struct|class|union) /) {
        if (code_of(text[path, last]) ~ /\{$/) open_class(code, indentation(whole))
    } else if ((mark = mark_for(whole, code)) != "") {
        split(substr(whole, 1, length(whole) - length(code)) mark code, lines, "\n")
        for (i = first; i <= last; i++) text[path, i] = lines[i - first + 1]
    }
    return last
}

function tag_part(path,    i, line, is_macro) {
    if (OWN_STANDARD in once_in_branch)
        for (i = 1; i <= line_count[path]; i++) text[path, i] = with_own_copies(text[path, i])
    scope = member_indent[0] = 0
    for (i = 1; i <= line_count[path]; i++) {
        line = code_of(text[path, i])
        if (is_macro && text[path, i - 1] !~ /\\$/) {
            is_macro = 0
            scope--
        }
        track_namespace(path, i)
        if (namespace_depth && line ~ /^#define/ && text[path, i] ~ /\\$/) {
            # A macro's body is like that of a class, with the name of the class around it.
            is_macro = 1
            member_indent[++scope] = 4
            class_name[scope] = class_name[scope - 1]
        } else if (!namespace_depth || line ~ /^ *(#|$|namespace|[A-Z_0-9]+\(.*\)$)/) continue
        else if (indentation(line) == member_indent[scope] && line !~ /^ *\}/) i = tag_declaration(path, i)
        else if (indentation(line) == member_indent[scope] - 4) {
            if (line ~ /^ *[a-z]+:$/) is_private[scope] = line !~ /public/
            if (line !~ /^ *\}/) continue
            sub(/\}/, special_members() "}", text[path, i])
            scope--
        }
    }
    if (scope || namespace_depth) fail(path ": a class or namespace does not seem to end; run `make format`")
}
