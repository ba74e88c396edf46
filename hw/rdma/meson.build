pvrdma_ss.add(when: pvrdma_ibverbs, if_true: files('x.c'))
