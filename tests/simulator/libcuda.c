/* The stand-in libcuda.so.1. cuda-bindings finds every other call through this one, which library.py answers. */

int (*get_proc_address)(const char *name, void **function, int version, unsigned long long flags, int *found);

int cuGetProcAddress_v2(const char *name, void **function, int version, unsigned long long flags, int *found) {
    return get_proc_address(name, function, version, flags, found);
}
