# The work of amalgamate.sh. Parameters after the wide gap in a function's list are its local variables.
#
# A "branch" names the #if branches that are open at a line, outermost first, as in "/3/17/". Text that was emitted
# in one branch is certain to be visible from another only if the first name is a prefix of the second.

function fail(message) {
    print "amalgamate: " message | "cat >&2"
    exit 1
}

# Loads a file into text[path, 1..line_count[path]]. `origin` is the place to blame if it is missing.
function load(path, origin,    line, count, status) {
    if (path in line_count) return
    count = 0
    while ((status = (getline line < path)) > 0) text[path, ++count] = line
    if (status < 0) fail(origin ": cannot read " path)
    close(path)
    line_count[path] = count
}

# The path of `name` as included from the file `includer`, spelled the same way whoever includes it.
function resolve(includer, name,    path) {
    path = includer
    sub(/[^\/]*$/, "", path)
    path = "/" path name
    while (sub(/\/\.\//, "/", path) || sub(/\/[^\/.][^\/]*\/\.\.\//, "/", path)) continue
    return substr(path, 2)
}

function is_directive(line, pattern) {
    return line ~ ("^[ \t]*#[ \t]*" pattern)
}

function included_name(line,    pieces) {
    split(line, pieces, /["<>]/)
    return pieces[2]
}

function track_branch(line) {
    if (is_directive(line, "(el|endif)")) sub(/[0-9]+\/$/, "", branch)
    if (is_directive(line, "(if|el)")) branch = branch (++branch_count) "/"
}

function emit(line) {
    if (line != "" || previous_line != "") print line
    previous_line = line
}

function emit_as_comment(path,    i) {
    load(path, "licence")
    for (i = 1; i <= line_count[path]; i++) emit(text[path, i] == "" ? "//" : "// " text[path, i])
}

# A folded-in xsimd takes other names, so that it never meets the user's own, of whatever version and in either order.
function with_xsimd_renamed(line,    done) {
    if (xsimd_root == "" || line ~ /^[ \t]*(\/\/|\*)|"xsimd"/) return line
    for (done = ""; match(line, /[A-Za-z0-9_]*(xsimd|XSIMD_)[A-Za-z0-9_]*/); line = substr(line, RSTART + RLENGTH))
        done = done substr(line, 1, RSTART - 1) bundled_name(substr(line, RSTART, RLENGTH))
    return done line
}

function bundled_name(name) {
    return name ~ /^xsimd/ ? "nabla_bundled_" name : name ~ /^XSIMD_/ ? "NABLA_BUNDLED_" name : name
}

function expand_part(path, origin,    i, line) {
    if (path in once_in_branch) {
        if (index(branch, once_in_branch[path]) == 1) return
        fail(origin ": " path " was inlined inside an #if branch that has ended; include it before that #if")
    }
    if (path in expanding) fail(origin ": " path " includes itself and has no #pragma once")
    load(path, origin)
    if (!is_tagged[path]++) tag_part(path)
    expanding[path] = 1
    if (path != ROOT) {
        emit("")
        emit("// ---- " path " ----")
    }
    for (i = 1; i <= line_count[path]; i++) {
        line = text[path, i]
        if (is_directive(line, "pragma[ \t]+once")) {
            once_in_branch[path] = branch
        } else if (is_directive(line, "include[ \t]*\"")) {
            expand_part(resolve(path, included_name(line)), path ":" i)
        } else if (xsimd_root != "" && is_directive(line, "include[ \t]*<xsimd/")) {
            fold_in_xsimd(included_name(line), path ":" i)
        } else {
            if (xsimd_root != "") gsub(/__has_include\(<xsimd\/[^>]*>\)/, "1", line)
            track_branch(line)
            emit(with_xsimd_renamed(line))
        }
    }
    delete expanding[path]
}

function fold_in_xsimd(name, origin) {
    # Our parts may undefine xsimd's include guards between two includes, so each starts afresh.
    split("", guarded_in_branch)
    expand_xsimd(name, origin)
}

# The line of a file's include guard, or 0 if it has none.
function guard_line(path,    i) {
    for (i = 1; i <= line_count[path]; i++)
        if (is_directive(text[path, i], "")) return is_directive(text[path, i], "ifndef") ? i : 0
    return 0
}

# xsimd includes some files from several #if branches. They keep their include guards, so they can be repeated
# wherever the earlier copy may not be visible.
function expand_xsimd(name, origin,    path, guard, outer_branch, i, line, included) {
    if (name in guarded_in_branch && index(branch, guarded_in_branch[name]) == 1) return
    path = xsimd_root "/" name
    load(path, origin)
    guard = guard_line(path)
    if (guard) guarded_in_branch[name] = branch
    outer_branch = branch
    emit("// ---- " name " ----")
    for (i = 1; i <= line_count[path]; i++) {
        line = text[path, i]
        # A few of its quoted includes are relative to the include directory, and those of xtl are not its own.
        if (is_directive(line, "include[ \t]*\"") && line !~ /"xtl\//) {
            included = included_name(line)
            expand_xsimd(included ~ /^xsimd\// ? included : resolve(name, included), path ":" i)
        } else {
            # An include guard hides only what was seen before, so it opens no branch.
            if (i != guard) track_branch(line)
            emit(with_xsimd_renamed(line))
        }
    }
    branch = outer_branch
}

BEGIN {
    ROOT = "src/nablatensor.hpp"
    branch = "/"
    prepare_tags()

    emit("// NablaTensor: tensors and automatic differentiation for C++17, in one header.")
    emit("// This file is generated from src/ by `make " (xsimd_root == "" ? "header" : "dist") "`. Do not edit it.")
    emit("//")
    emit_as_comment("LICENSE")
    if (xsimd_root != "") {
        emit("//")
        emit("// This file also contains xsimd, with its names changed, under the following licence.")
        emit("//")
        emit_as_comment("tools/xsimd-license.txt")
    }
    emit("")
    emit("#ifndef NABLATENSOR_HPP")
    emit("#define NABLATENSOR_HPP")
    emit("")
    # xsimd is not written for every user's warnings. The pragma itself draws one in a main file.
    if (xsimd_root != "") emit("#if defined(__GNUC__) && __INCLUDE_LEVEL__\n#pragma GCC system_header\n#endif")
    expand_part(ROOT, "root")
    finish_tags()
    emit("")
    emit("#endif // NABLATENSOR_HPP")
}
