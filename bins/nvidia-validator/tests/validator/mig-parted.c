/* Stands in for nvidia-mig-parted. The layout that the GPUs have is in the file /layout. */
#include <stdio.h>
#include <string.h>

int main(int count, char **arguments) {
    const char *wanted = arguments[count - 1];
    char present[64] = "";
    FILE *file;
    for (int i = 1; i < count; i++)
        if (strcmp(arguments[i], "--valid-config") == 0 || strcmp(arguments[i], "--mode-only") == 0) return 0;
    if (strcmp(arguments[2], "apply") == 0) return fputs(wanted, fopen("/layout", "w")) < 0;
    if ((file = fopen("/layout", "r"))) fgets(present, sizeof present, file);
    return strcmp(present, wanted) != 0;
}
