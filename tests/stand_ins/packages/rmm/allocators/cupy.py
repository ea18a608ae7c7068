from rmm import mr


def rmm_cupy_allocator(nbytes):
    return mr.get_current_device_resource().allocate(nbytes)
