# Reads the names of an object's weak functions, and then its disassembly. Prints the way from each function that has
# no tag, so that any file may be given it, to an instruction that the first x86-64 processors lack.

function way_to_extension(name,    count, callees, i, way) {
    if (name in extension) return extension[name]
    if (seen[name]++) return ""
    count = split(calls[name], callees)
    for (i = 1; i <= count; i++)
        if ((way = way_to_extension(callees[i])) != "") return extension[name] = callees[i] " -> " way
    return ""
}

FILENAME == ARGV[1] { is_weak[$1] = 1; next }
/^[0-9a-f]+ <.*>:$/ { name = substr($2, 2, length($2) - 3); next }
$2 ~ /^(v|k|andn$|bextr|bls|bzhi|mulx|pdep|pext$|rorx|s[ah][lr]x|lzcnt|movbe|popcnt)/ { extension[name] = $2 }
match($0, /<[^+>]*/) { calls[name] = calls[name] " " substr($0, RSTART + 1, RLENGTH - 1) }

END {
    # An old processor takes lzcnt for bsr, and std::sort does not mind.
    for (name in is_weak) if (name ~ /^_ZSt4__lg|^_ZSt13__countl_zero/) delete extension[name]
    for (name in is_weak)
        if (name !~ /B[0-9]+flags_/ && (way = way_to_extension(name)) != "") { print name " -> " way; found = 1 }
    exit found
}
