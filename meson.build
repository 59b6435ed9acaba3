project(
  'nablatensor',
  'cpp',
  version: run_command('tools/version.sh', check: true).stdout().strip(),
  license: 'MIT',
  meson_version: '>=0.58',
  default_options: ['cpp_std=c++17', 'warning_level=3', 'debug=false'],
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
  header_args = ['-I' + package / 'include']
else
  run_command('tools/deps.sh', deps_dir, env: compiler, check: true)
  header_args = ['-I' + meson.current_source_dir(), '-isystem' + deps_dir / 'include']
  add_project_arguments(cpp.get_supported_arguments('-Wshadow', '-Wconversion'), language: 'cpp')
endif

foreach macro : get_option('macros')
  header_args += '-D' + macro
endforeach
nablatensor_dep = declare_dependency(compile_args: header_args, dependencies: dependency('threads'))

# The library is built only if something links it. It is optimized even in a debug build, where it gets line numbers
# alone. A section for each function lets the linker drop what a program does not call.
level = get_option('optimization') == 's' ? 's' : '2'
if not meson.is_subproject() and get_option('b_sanitize') != 'none'
  level = '1' # since our own sanitized tests would gain less from -O2 than it costs
endif
library_args = ['-O' + level, '-ffunction-sections', '-fdata-sections'] + (get_option('debug') ? ['-g1'] : [])
drop_unused = host_machine.system() == 'darwin' ? ['-Wl,-dead_strip'] : ['-Wl,--gc-sections']
if cpp.get_argument_syntax() == 'msvc'
  library_args = ['/Gy', '/Gw', '/bigobj']
  drop_unused = []
endif
library = static_library(
  'nablatensor',
  # Copied, or it would include the header beside it, which has no xsimd folded in.
  configure_file(input: 'nablatensor.cpp', output: 'nablatensor.cpp', copy: true),
  implicit_include_directories: false,
  cpp_args: library_args,
  dependencies: nablatensor_dep,
  override_options: ['optimization=' + level],
  build_by_default: false,
)
nablatensor_compiled_dep = declare_dependency(
  compile_args: '-DNABLA_SEPARATE',
  link_with: library,
  link_args: drop_unused,
  dependencies: nablatensor_dep,
)

if meson.is_subproject()
  meson.override_dependency('nablatensor', nablatensor_dep)
  meson.override_dependency('nablatensor-compiled', nablatensor_compiled_dep)
  subdir_done()
endif

root = meson.current_source_dir()

# Tests are found by name, as in the Makefile, so that neither build can miss one. After adding a file, run
# `meson setup --reconfigure`.
kernel_sources = []
unit_sources = []
foreach source : run_command('sh', '-c', 'ls tests/test_*.cpp', check: true).stdout().split()
  if source.contains('kernel')
    kernel_sources += source
  else
    unit_sources += source
  endif
endforeach
program_sources = run_command('find', 'tests', '-path', 'tests/programs/*.cpp', check: true).stdout().split()

unit_source = meson.current_build_dir() / 'joined/unit.cpp'
kernels_source = meson.current_build_dir() / 'joined/kernels.cpp'
run_command('tools/join_tests.sh', unit_source, unit_sources, check: true)
run_command('tools/join_tests.sh', kernels_source, kernel_sources, check: true)

runner = static_library('runner', 'tests/main.cpp', dependencies: nablatensor_dep)
unit = executable('unit', unit_source, link_whole: runner, dependencies: nablatensor_compiled_dep)
test('unit', unit, workdir: root, timeout: 600)
# These call the kernels themselves, which a file with NABLA_SEPARATE cannot do.
kernels = executable('kernels', kernels_source, link_whole: runner, dependencies: nablatensor_dep, cpp_args: '-O1')
test('kernels', kernels, workdir: root, timeout: 600)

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

digits = executable('digits', 'examples/digits.cpp', dependencies: nablatensor_compiled_dep)
digits_data = files('examples/data/digits.csv')
run_target('demo', command: [digits, digits_data])
test('demo', digits, args: [digits_data, '--epochs', '1'], timeout: 600)
