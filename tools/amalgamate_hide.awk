# The second pass of amalgamate.sh. A file with NABLA_SEPARATE calls the compiled library, so it need not even parse most
# of the header. This pass finds what such a file can reach, and puts the rest under `#ifndef NABLA_DECLARATIONS_ONLY`.
#
# It starts from the public declarations, and keeps every declaration in `detail` whose name kept code mentions. It does
# not enter the body of a function that is compiled once, or the functions that only a primitive's table points to.
# Going by names alone keeps too much at times, but never too little.

{ source[NR] = $0 }

function is_blank(i) {
    return code_of(source[i]) ~ /^ *$/
}

function is_preprocessor(i) {
    return source[i] ~ /^ *#/ || source[i - 1] ~ /\\$/
}

# The last line of the head of the declaration that starts at line `first`. The text of the head goes to `head_text`.
function end_of_head(first,    last) {
    head_text = code_of(source[last = first])
    if (head_text ~ /^ *[A-Z_0-9]+\(.*\)$/) return last
    while (code_of(source[last]) !~ /[{};]$/) head_text = head_text "\n" code_of(source[++last])
    return last
}

# The line that closes the declaration whose head is from `first` to `last`.
function end_of_body(first, last,    indent) {
    if (code_of(source[last]) !~ /\{$/) return last
    indent = indentation(source[first])
    while (source[++last] !~ CLOSING_LINE || indentation(source[last]) != indent) continue
    return last
}

# Whether every #if among these lines also ends there, so that another can stand around them.
function has_whole_branches(first, last,    depth) {
    for (depth = 0; first <= last; first++) {
        if (source[first] ~ /^ *# *if/) depth++
        else if (source[first] ~ /^ *# *(el|endif)/ && !depth) return 0
        else if (source[first] ~ /^ *# *endif/) depth--
        else if (source[first] ~ /^ *# *(define|undef)/) return 0
    }
    return !depth
}

# The name by which other code reaches a declaration, or "" if it must always stay. A member goes by its class.
function declared_name(code,    name) {
    if (sub(/^NABLA_PRIMITIVE\(/, "", code)) code = "struct " code
    sub(/^NABLA_COMPILED_ONCE\(/, "", code)
    code = after_prefixes(code)
    gsub(/NABLA_TAG[A-Z_]* |alignas\([^)]*\) /, "", code)
    if (sub(/^(struct|class|union|enum class) /, "", code) || (code ~ /^using [A-Za-z_0-9]+ =/ && sub(/^using /, "", code)))
        return match(code, /^[A-Za-z_0-9]+/) ? substr(code, 1, RLENGTH) : ""
    if (code ~ /^(enum|using|static_assert|extern|[A-Z_0-9]+\(|[^(=]*\(\*)/) return ""
    if ((name = function_head(code)) == "" && match(code, /[[{=;]/)) {
        if (code ~ /\(/ && code !~ /constexpr/) return "" # initializing this variable may have an effect
        name = substr(code, 1, RSTART - 1)
    }
    while (gsub(/<[^<>]*>/, "", name)) continue
    sub(/ *$/, "", name)
    sub(/.*[ \n*&]/, "", name)
    if (sub(/::[^:]*$/, "", name)) sub(/.*::/, "", name)
    return name ~ /^operator/ ? "" : name
}

function hide(first, last) {
    while (source[first - 1] ~ /^ *\/\/\//) first--
    while (first <= last) is_hidden[first++] = 1
}

# Hides what only the compiled library needs of one function, whose head is in `head_text`.
function hide_library_part(first, head_last, last, is_private,    head, is_out_of_class) {
    if (!has_whole_branches(first, last)) return
    head = function_head(after_prefixes(head_text))
    is_out_of_class = head ~ /::[a-z_]+$/
    if (is_private && head ~ TABLE_FUNCTIONS && (is_out_of_class || head ~ / static /)) {
        hide(first, last)
    } else if (head ~ /NABLA_TAG_UNLESS_SEPARATE/ && last > head_last) {
        if (!is_out_of_class) opens_hidden_body[head_last] = 1
        hide(is_out_of_class ? first : head_last + 1, last)
    }
}

# Notes the declaration that starts at line `first`, and returns its last line.
function read_declaration(first, is_private,    head_last, last, name, is_class, i, member_head_last, member_last) {
    last = end_of_body(first, head_last = end_of_head(first))
    name = is_private && has_whole_branches(first, last) ? declared_name(head_text) : ""
    declarations[name] = declarations[name] " " first
    last_line[first] = last
    is_class = after_prefixes(head_text) ~ /^(struct|class) /
    if (!is_class) hide_library_part(first, head_last, last, is_private)
    for (i = head_last + 1; is_class && i < last; i++) {
        if (is_blank(i) || is_preprocessor(i) || source[i] !~ /^    [^ }]/) continue
        member_last = end_of_body(i, member_head_last = end_of_head(i))
        hide_library_part(i, member_head_last, member_last, is_private)
        i = member_last
    }
    return last
}

# What our macros mention must stay. Those of an xsimd that is folded in mean other things by the same words.
function read_declarations(    i, depth, is_private, is_ours) {
    for (i = 1; i <= NR; i++) {
        if (source[i] ~ /^namespace [^=]*\{$/ && (depth || source[i] ~ /^namespace nabla[ :]/)) {
            depth++
            is_private[depth] = is_private[depth - 1] || source[i] ~ /detail/
        } else if (is_preprocessor(i)) {
            if (source[i - 1] !~ /\\$/) is_ours = depth || source[i] ~ /NABLA/
            if (is_ours) declarations[""] = declarations[""] " " (last_line[i] = i)
        } else if (!depth || is_blank(i)) continue
        else if (source[i] ~ /^\}/) depth--
        else i = read_declaration(i, is_private[depth])
    }
}

# Keeps the declarations of this name, and then those of each name that they mention. What follows a dot is a member.
function keep(root,    queue, count, done, starts, start, i, code, words, word) {
    is_kept[queue[count = 1] = root] = 1
    for (done = 1; done <= count; done++) {
        split(declarations[queue[done]], starts, " ")
        for (start in starts) {
            for (i = starts[start] + 0; i <= last_line[starts[start]]; i++) {
                if (i in is_hidden) continue
                code = source[i]
                gsub(/"([^"\\]|\\.)*"|\/\/.*|\.\.\.|(\.|->)[A-Za-z_0-9]+/, " ", code)
                split(code, words, /[^A-Za-z_0-9]+/)
                for (word in words) if (words[word] in declarations && !is_kept[words[word]]++) queue[++count] = words[word]
            }
        }
    }
}

function hide_the_rest(    name, starts, start) {
    for (name in declarations) {
        if (is_kept[name]) continue
        split(declarations[name], starts, " ")
        for (start in starts) hide(starts[start] + 0, last_line[starts[start]])
    }
}

# One #ifndef serves for neighbours that only comments and empty lines part.
function print_header(    i, next_code, is_open) {
    for (i = 1; i <= NR; i++) {
        if (i in is_hidden && !is_open++) print "#ifndef NABLA_DECLARATIONS_ONLY"
        if (i in opens_hidden_body && !is_open++) {
            print code_of(source[i]) ~ /^ *\{$/ ? "" : substr(source[i], 1, length(code_of(source[i])) - 2)
            print "#ifdef NABLA_DECLARATIONS_ONLY\n;\n#else\n{"
        } else print source[i]
        for (next_code = i + 1; is_open && next_code <= NR && is_blank(next_code); next_code++) continue
        if (is_open && !(next_code in is_hidden)) {
            print "#endif"
            is_open = 0
        }
    }
}

END {
    CLOSING_LINE = "^ *(NABLA_TAG_[A-Z]+\\(.*\\) )?\\}"
    TABLE_FUNCTIONS = "[ :](infer|eval|eval_on_device|gradient|formula|has_kernel|forward)$"
    read_declarations()
    keep("")
    hide_the_rest()
    print_header()
}
