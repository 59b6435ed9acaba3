project(
  'nablatensor',
  'cpp',
  version: run_command('tools/version.sh', check: true).stdout().strip(),
  license: 'MIT',
  meson_version: '>=0.58',
  default_options: ['cpp_std=c++17', 'warning_level=3', 'optimization=1', 'debug=false'],
)

fs = import('fs')
cpp = meson.get_compiler('cpp')
deps_dir = meson.current_build_dir() / 'deps'
compiler = {'CXX': ' '.join(cpp.cmd_array())}

# include_directories() refuses an absolute path inside the source tree, which is where most build directories are.
if meson.is_subproject()
  package = meson.current_build_dir() / 'package'
  run_command('tools/package.sh', package, deps_dir, env: compiler, check: true)
  fs.read('nablatensor.hpp') # so that a change to the library sets the build up again
  nablatensor_dep = declare_dependency(compile_args: '-I' + package / 'include', dependencies: dependency('threads'))
  meson.override_dependency('nablatensor', nablatensor_dep)
  subdir_done()
endif

run_command('tools/deps.sh', deps_dir, env: compiler, check: true)
nablatensor_dep = declare_dependency(
  include_directories: include_directories('.'),
  compile_args: ['-isystem' + deps_dir / 'include'],
  dependencies: dependency('threads'),
)

add_project_arguments(cpp.get_supported_arguments('-Wshadow', '-Wconversion'), language: 'cpp')
root = meson.current_source_dir()

# Tests are found by name, as in the Makefile, so that neither build can miss one. After adding a file, run
# `meson setup --reconfigure`.
units_dir = meson.current_build_dir() / 'units'
run_command('sh', '-c', 'tools/test_units.sh "$0" tests/test_*.cpp', units_dir, check: true)
unit_sources = [units_dir / 'unit1.cpp', units_dir / 'unit2.cpp', 'tests/main.cpp']
program_sources = run_command('find', 'tests', '-path', 'tests/programs/*.cpp', check: true).stdout().split()

test('unit', executable('unit', unit_sources, dependencies: nablatensor_dep), workdir: root, timeout: 600)

foreach source : program_sources
  # The first line names the compiler flags that the program is there to test.
  first_line = fs.read(source).split('\n')[0]
  flags = first_line.startswith('// flags:') ? first_line.replace('// flags:', '').split() : []
  name = fs.stem(source)
  # It would take a minute to compile, and the unit tests run the same kernels under the sanitizer.
  if name == 'fast_math' and get_option('b_sanitize') != 'none'
    continue
  endif
  program = executable('test-' + name, source, cpp_args: flags, link_args: flags, dependencies: nablatensor_dep)
  test(name, program, workdir: root, timeout: 600)
endforeach

digits = executable(
  'digits',
  'examples/digits.cpp',
  dependencies: nablatensor_dep,
  # Under a sanitizer the vector kernels would take a minute to compile, and the unit tests cover them.
  cpp_args: get_option('b_sanitize') == 'none' ? [] : ['-DNABLA_NO_SIMD'],
  override_options: get_option('b_sanitize') == 'none' ? ['optimization=2'] : [],
)
digits_data = files('examples/data/digits.csv')
run_target('demo', command: [digits, digits_data])
test('demo', digits, args: [digits_data, '--epochs', '1'], timeout: 600)
