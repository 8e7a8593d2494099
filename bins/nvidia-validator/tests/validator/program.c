/* Stands in for any of NVIDIA's programs. It prints how it was started, and fails if /broken exists. */
#include <stdio.h>
#include <unistd.h>

int main(int count, char **arguments, char **variables) {
    if (access("/broken", F_OK) == 0) {
        puts("Driver/library version mismatch");
        return 18;
    }
    for (int i = 0; i < count; i++) printf("%s%c", arguments[i], i + 1 < count ? ' ' : '\n');
    for (; *variables; variables++) puts(*variables);
    FILE *parameters = fopen("/proc/driver/nvidia/params", "r");
    for (int byte; parameters && (byte = getc(parameters)) != EOF;) putchar(byte);
    return 0;
}
