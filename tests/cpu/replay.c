/* Runs one job in another architecture's process. The arguments are the runtime's library and, for each kernel, its
   library, its symbol and its offset in the job. Arrays come on standard input, each after its length: the job, the
   workspace, and the slots. All go back on standard output. Each ends against a page that cannot be touched, so
   reading past one is a crash. */
#include <dlfcn.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

int main(int count, char **arguments) {
    void *arrays[64];
    int64_t sizes[64], page = sysconf(_SC_PAGESIZE);
    int read = 0;
    for (; read < 64 && fread(&sizes[read], 8, 1, stdin); read++) {
        int64_t size = sizes[read], mapped = (size + page - 1) / page * page;
        char *pages = mmap(NULL, mapped + page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        mprotect(pages + mapped, page, PROT_NONE);
        arrays[read] = pages + mapped - size;
        if (fread(arrays[read], 1, size, stdin) != (size_t)size) return 1;
    }
    for (int i = 2; i < count; i += 3)
        *(void **)((char *)arrays[0] + atoi(arguments[i + 2])) = dlsym(dlopen(arguments[i], RTLD_NOW), arguments[i + 1]);
    int (*run)(void *, void **, void *, size_t) = dlsym(dlopen(arguments[1], RTLD_NOW), "kgen_run");
    if (run(arrays[0], arrays + 2, arrays[1], sizes[1])) return 1;
    for (int i = 0; i < read; i++) fwrite(arrays[i], 1, sizes[i], stdout);
    return 0;
}
