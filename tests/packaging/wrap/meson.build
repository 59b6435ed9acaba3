project('first', 'cpp', default_options: ['cpp_std=c++17', 'debug=false'])

executable('first', 'first.cpp', dependencies: dependency('nablatensor', version: get_option('version')))
