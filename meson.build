# SPDX-License-Identifier: GPL-2.0-or-later
# QEMU's build enters here, as its subdirectory pvrdma/.

pvrdma_include = declare_dependency(include_directories: 'include')
pvrdma_ibverbs = dependency('libibverbs', required: false)
pvrdma_isal = dependency('libisal')

pvrdma_ss = ss.source_set()
pvrdma_ss.add(pvrdma_include)
subdir('hw/rdma')
system_ss.add_all(when: 'CONFIG_VMW_PVRDMA', if_true: pvrdma_ss)

if have_system
  subdir('tests/qtest')
endif
