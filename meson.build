project(
  'dsec',
  version: '0.1.0',
  meson_version: '>= 1.7',
  default_options: ['c_std=gnu11', 'warning_level=2'],
)

python = import('python').find_installation(pure: false)
site = python.get_install_dir()

# The wheel adds two names to site-packages: libdsec, and dsec with every other directory below it.
packages = {
  'libdsec': 'libdsec',
  'cluster': 'dsec/cluster',
  'cpusched': 'dsec/cpusched',
  'dsecd': 'dsec/dsecd',
  'isolation': 'dsec/isolation',
  'lazyfs': 'dsec/lazyfs',
  'memory': 'dsec/memory',
  'tools': 'dsec/tools',
}

# Meson takes no patterns, so this names the bytecode cache of each package below a directory.
list_caches = '''
import os, sys
for path, _, _ in os.walk(sys.argv[1]):
    print(os.path.relpath(os.path.join(path, "__pycache__"), sys.argv[1]))
'''

foreach directory, package : packages
  caches = run_command(python, '-c', list_caches, directory, check: true)
  install_subdir(
    directory,
    install_dir: site / package,
    strip_directory: true,
    install_tag: 'python-runtime',
    exclude_directories: ['_native'] + caches.stdout().split(),
    exclude_files: ['dev'],
  )
endforeach

python.install_sources(
  configure_file(output: '__init__.py', command: [python, '-c', ''], capture: true),
  subdir: 'dsec',
)
# The benchmarks record it.
vcs_tag(
  input: configure_file(output: 'commit.in', command: [python, '-c', 'print("@VCS_TAG@")'], capture: true),
  output: 'commit',
  command: [python, '-c', 'import subprocess; subprocess.run("git describe --always --dirty", shell=True, check=True)'],
  fallback: 'unknown',
  install: true,
  install_dir: site / 'dsec',
  install_tag: 'python-runtime',
)
# `dsecctl install` puts these on the host.
install_data(
  'packaging/dsecd.service',
  'packaging/dsec-sandboxes.service',
  'packaging/dsec-coordinator.service',
  'packaging/dsec-etcd.service',
  'packaging/needrestart.conf',
  'packaging/udev.rules',
  install_dir: site / 'dsec/packaging',
  install_tag: 'python-runtime',
)
python.install_sources('dsecd/_native/__init__.py', subdir: 'dsec/dsecd/_native')

# Other systems get the SDK and dsecctl, which can drive a node elsewhere.
if host_machine.system() == 'linux'
  add_languages('c', native: false)
  subdir('dsecd/_native')
endif
