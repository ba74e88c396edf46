# SPDX-License-Identifier: GPL-2.0-or-later
# QEMU's build enters here, as its subdirectory pvrdma/.

pvrdma_include = declare_dependency(include_directories: 'include')
pvrdma_ibverbs = dependency('libibverbs', required: false)
pvrdma_rdmacm = dependency('librdmacm', required: false)
pvrdma_isal = dependency('libisal')

# compat.h asks what this tree has. QEMU's headers cannot be compiled before
# the build has begun, so look at their text.
pvrdma_has = configuration_data()
foreach name, sign : {
  'CONST_CLASS_DATA': ['qom/object.h', 'klass, const void *data)'],
  'LOCKLESS_IO': ['system/memory.h', 'enable_lockless_io('],
  'VMSTATE_INFO_LOAD': ['migration/vmstate.h', '(*load)(QEMUFile'],
  'VMSTATE_SAVE_WITH_ERR': ['migration/vmstate.h', 'save_state_with_err('],
}
  path = meson.project_source_root() / 'include' / sign[0]
  pvrdma_has.set10('QEMU_HAS_' + name,
                   fs.exists(path) and fs.read(path).contains(sign[1]))
endforeach
foreach name, header : {
  'CORE_BOARDS_H': 'hw/core/boards.h',
  'CORE_QDEV_PROPERTIES_H': 'hw/core/qdev-properties.h',
  'SYSTEM_ADDRESS_SPACES_H': 'system/address-spaces.h',
  'SYSTEM_MEMORY_CACHED_H': 'system/memory_cached.h',
  'SYSTEM_RAMBLOCK_H': 'system/ramblock.h',
}
  path = meson.project_source_root() / 'include' / header
  pvrdma_has.set10('QEMU_HAS_' + name, fs.exists(path))
endforeach
pvrdma_has.set10('HAS_UNINITIALIZED',
                 cc.has_argument('-ftrivial-auto-var-init=zero'))
pvrdma_has.set10('HOST_IS_WEAKLY_ORDERED',
                 host_machine.cpu_family() not in ['x86', 'x86_64'])
configure_file(output: 'qemu-has.h', configuration: pvrdma_has)
configure_file(output: 'version.h', configuration: {
  'RDMA_PRODUCT_VERSION': '"@0@"'.format(fs.read('VERSION').strip()),
})

pvrdma_ss = ss.source_set()
pvrdma_ss.add(pvrdma_include)
subdir('hw/rdma')
system_ss.add_all(when: 'CONFIG_VMW_PVRDMA', if_true: pvrdma_ss)

if have_system
  subdir('tests/qtest')
  subdir('bench/device')
endif
