# The work of extract_docs.sh for one page. Programs are written to files whose names start with `stem`.
# Parameters after the wide gap in a function's list are its local variables.

function complain(line, message) {
    print FILENAME ":" line ": " message | "cat >&2"
    failed = 1
}

# Makes the compiler report errors at their place in the page.
function line_marker(line) {
    return "#line " line " \"" FILENAME "\"\n"
}

function check_excerpt(path,    line, status, content) {
    content = "\n"
    while ((status = (getline line < path)) > 0) content = content line "\n"
    close(path)
    if (status < 0) complain(fence_line, "cannot read " path)
    else if (!index(content, "\n" block)) complain(fence_line, "this block is not a verbatim excerpt of " path)
}

function write_program(path, source) {
    printf "%s", source > path
    close(path)
}

# Its function stays open until the next block of C++, so that tables can add to it.
function add_fragment(    name, lines, count, i) {
    name = "block_at_line_" fence_line
    functions = functions "static void " name "() {\n" line_marker(fence_line + 1)
    count = split(block, lines, "\n")
    for (i = 1; i < count; i++) {
        if (lines[i] ~ /^#include/) {
            includes = includes lines[i] "\n"
            lines[i] = ""
        }
        functions = functions lines[i] "\n"
    }
    calls = calls "    " name "();\n"
    is_fragment_open = 1
}

function close_fragment() {
    if (is_fragment_open) functions = functions "}\n"
    is_fragment_open = 0
}

# Splits a row of a table at its bars, but not at the escaped ones. The first cell is number 2.
function split_row(row, cells,    count, i) {
    gsub(/\\\|/, SUBSEP, row)
    count = split(row, cells, "|")
    for (i = 1; i <= count; i++) gsub(SUBSEP, "|", cells[i])
    return count
}

# The number of the cell that reads "C++", or else 0.
function code_column_of(heading,    cells, i) {
    for (i = split_row(heading, cells); i > 0; i--)
        if (cells[i] ~ /^ *C\+\+ *$/) break
    return i
}

# Between backticks, every second piece is code.
function add_cell(cell,    pieces, count, i, code) {
    count = split(cell, pieces, "`")
    if (!is_fragment_open) complain(FNR, "a C++ column must follow a block of statements")
    else if (count < 3) complain(FNR, "this C++ cell has no code")
    for (i = 2; is_fragment_open && i < count; i += 2) {
        code = (pieces[i] ~ /;[ }]*$/) ? pieces[i] : "static_cast<void>(" pieces[i] ");"
        functions = functions line_marker(FNR) code "\n"
    }
}

function finish_block() {
    if (language != "cpp") return
    close_fragment()
    if (attribute ~ /^file=/) check_excerpt(substr(attribute, length("file=") + 1))
    else if (attribute != "") complain(fence_line, "unknown attribute " attribute)
    else if (block ~ /int main *\(/) write_program(stem "-line-" fence_line ".cpp", line_marker(fence_line + 1) block)
    else add_fragment()
}

!in_block && /^ *```[^`]*$/ {
    in_block = 1
    fence_line = FNR
    indent = index($0, "`") - 1
    language = substr($1, 4)
    attribute = $2
    block = ""
    next
}

in_block && /^ *``` *$/ {
    in_block = 0
    finish_block()
    next
}

in_block { block = block substr($0, indent + 1) "\n" }

# A table has a heading, a rule, and then its rows.
{ table_line = (!in_block && $0 ~ /^\|/) ? table_line + 1 : 0 }
table_line == 1 { code_column = code_column_of($0) }
table_line > 2 && code_column {
    split_row($0, row_cells)
    add_cell(row_cells[code_column])
}

END {
    close_fragment()
    if (in_block) complain(fence_line, "this block is never closed")
    if (calls != "") {
        prelude = "#include \"nablatensor.hpp\"\n#include <iostream>\n" includes "using namespace nabla;\n"
        write_program(stem "-fragments.cpp", prelude functions "int main() {\n" calls "}\n")
    }
    exit failed
}
