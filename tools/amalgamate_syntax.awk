# How the passes of amalgamate.sh read C++. They rely on the layout that clang-format gives: a declaration starts a
# line, at the indentation of its scope.

function indentation(line) {
    match(line, /^ */)
    return RLENGTH
}

# A line without its comment, or the backslash that continues a macro.
function code_of(line) {
    sub(/ *(\/\/.*|\\)$/, "", line)
    return line
}

# What follows the <...> or (...) that `code` starts with.
function after_brackets(code,    i, c, angles, parentheses) {
    for (i = 1; i <= length(code); i++) {
        c = substr(code, i, 1)
        parentheses += (c == "(") - (c == ")")
        if (!parentheses) angles += (c == "<") - (c == ">")
        if (!parentheses && !angles) break
    }
    return substr(code, i + 1)
}

# A declaration from where an attribute of ours may stand.
function after_prefixes(code) {
    while (1) {
        if (sub(/^template */, "", code)) code = after_brackets(code)
        else if (!sub(/^([ \\\n]+|\/\/[^\n]*|NABLA_LAZY|\[\[[a-z_:, ]*\]\])/, "", code)) return code
    }
}

# The words up to a function's name, without template arguments, as in "static List grad". Else "".
function function_head(code,    head) {
    for (head = ""; match(code, /[[<({=;]|operator[^a-z_]/); code = after_brackets(code)) {
        head = head substr(code, 1, RSTART - 1)
        code = substr(code, RSTART)
        if (code ~ /^operator/) return head "operator"
        if (code ~ /^([[{=;]|\([*&])/) return ""
        if (code ~ /^\(/ && head !~ /(decltype|alignas|__attribute__)$/) return head
    }
    return ""
}
