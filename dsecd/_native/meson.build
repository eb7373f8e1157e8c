native_dir = python.get_install_dir() / 'dsec/dsecd/_native'
here = include_directories('.')
add_project_arguments('-D_GNU_SOURCE', language: 'c')
compiler = meson.get_compiler('c')

strict = compiler.get_supported_arguments(
  '-Wconversion', '-Wshadow', '-Wformat=2', '-Wcast-qual', '-Wmissing-prototypes', '-Wvla',
  '-fstack-protector-strong',
)

# A static program cannot hold AddressSanitizer, so that build of aether needs an image with glibc.
sanitized = get_option('b_sanitize').contains('address')
linking = sanitized ? ['-static-libasan', '-static-libubsan', '-static-libgcc'] : ['-static']

actions = files(
  'launcher/files.c', 'launcher/mounts.c', 'launcher/namespaces.c', 'launcher/plan.c',
  'launcher/process.c',
)

executable(
  'dsec-launcher',
  actions + files('launcher/main.c'),
  include_directories: here,
  c_args: strict,
  link_args: linking,
  install: true,
  install_dir: native_dir,
)

executable(
  'dsec-aether',
  files(
    'aether/accept.c', 'aether/alarm.c', 'aether/allocations.c', 'aether/arrivals.c',
    'aether/call.c', 'aether/cgroup.c',
    'aether/cgroup_usage.c', 'aether/channel.c', 'aether/child.c', 'aether/clock.c',
    'aether/command.c', 'aether/disk.c', 'aether/disk_hold.c', 'aether/entries.c',
    'aether/events.c', 'aether/fields.c', 'aether/fifo.c', 'aether/file_flags.c', 'aether/files.c',
    'aether/identity.c', 'aether/input.c', 'aether/loop.c', 'aether/machine.c', 'aether/main.c',
    'aether/main_process.c', 'aether/notifications.c', 'aether/op.c', 'aether/output.c',
    'aether/paths.c', 'aether/pipe_guard.c', 'aether/port.c', 'aether/process.c',
    'aether/requests.c', 'aether/resume.c', 'aether/retained.c', 'aether/session.c',
    'aether/shell.c', 'aether/shell_text.c', 'aether/shell_trace.c', 'aether/socketcall.c',
    'aether/syscall_proxy.c', 'aether/terminal.c', 'aether/trees.c', 'aether/worker.c',
    'common/remove_tree.c',
  ),
  include_directories: here,
  c_args: strict,
  link_args: linking,
  dependencies: dependency('threads'),
  install: true,
  install_dir: native_dir,
)

executable(
  'dsec-executor',
  files(
    'aether/identity.c', 'executor/fork_server.c', 'executor/forks.c', 'executor/input.c',
    'executor/jail.c', 'executor/machine.c', 'executor/main.c', 'executor/outputs.c',
    'executor/run.c',
  ),
  include_directories: here,
  c_args: strict,
  link_args: linking,
  dependencies: dependency('threads'),
  install: true,
  install_dir: native_dir,
)

# An image's Python loads this library, so it is linked to no C library of its own.
shared_module(
  'dsec-forks',
  'executor/forks.c',
  name_prefix: '',
  include_directories: here,
  c_args: strict + ['-fno-stack-protector', '-U_FORTIFY_SOURCE'],
  link_args: '-nostdlib',
  override_options: ['b_sanitize=none'],
  install: true,
  install_dir: native_dir,
)

executable(
  'dsec-guest',
  actions + files('guest/changes.c', 'guest/main.c', 'guest/port.c', 'guest/actions.c'),
  include_directories: here,
  c_args: strict,
  link_args: '-static',
  override_options: ['b_sanitize=none'],
  install: true,
  install_dir: native_dir,
)

# This library is preloaded into QEMU.
shared_module(
  'dsec-shim',
  files('shim/main.c', 'shim/memory_file.c', 'shim/pager.c', 'shim/saving.c'),
  name_prefix: '',
  include_directories: here,
  c_args: strict,
  gnu_symbol_visibility: 'hidden',
  dependencies: dependency('threads'),
  override_options: ['b_sanitize=none'],
  install: true,
  install_dir: native_dir,
)

bindings = custom_target(
  input: ['bindings.cdef', 'bindings.h'],
  output: '_bindings.c',
  command: [
    find_program('cffi-gen-src'), 'read-sources', 'dsec.dsecd._native._bindings', '@INPUT@',
    '@OUTPUT@',
  ],
)

python.extension_module(
  '_bindings',
  bindings,
  link_with: static_library(
    'common', 'common/brief_write.c', 'common/clone_root.c', 'common/directory_state.c',
    'common/quota.c', 'common/remove_tree.c', 'common/tree_size.c', 'common/unused_network.c',
    'common/pump.c', 'reader/reader.c',
    include_directories: here, c_args: strict, pic: true,
  ),
  include_directories: here,
  dependencies: [
    compiler.find_library('dl', required: false), compiler.find_library('rt', required: false),
    dependency('threads'),
  ],
  install: true,
  subdir: 'dsec/dsecd/_native',
)
