project('first', 'cpp', default_options: ['cpp_std=c++17'])

version = get_option('version')
executable('alone', 'alone.cpp', dependencies: dependency('nablatensor', version: version))
executable('separate', 'separate.cpp', dependencies: dependency('nablatensor-compiled', version: version), build_by_default: false)
