/* Stands in for NVIDIA's toolkit. It stops halfway while /hold exists, and fails there if /broken does. */
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/prctl.h>
#include <sys/stat.h>
#include <unistd.h>

#define HANDLER "[plugins.%s.containerd.runtimes.nvidia.options]\nBinaryName = '/toolkit/nvidia-container-runtime'\n"
#define IMPORT "imports = ['/etc/containerd/conf.d/*.toml']\n"
#define HOOK "/oci-nvidia-hook.json"

static char *setting(const char *name) { return getenv(name) ?: ""; }

static char *load(const char *path) {
    char *text = calloc(1, 65536);
    FILE *file = fopen(path, "r");
    if (file) fread(text, 1, 65535, file);
    return text;
}

#define STORE(path, ...) do { FILE *file = fopen(path, "w"); fprintf(file, __VA_ARGS__); fclose(file); } while (0)

int main(int count, char **arguments) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    sigset_t signals;
    sigemptyset(&signals);
    sigaddset(&signals, SIGTERM);
    sigprocmask(SIG_BLOCK, &signals, NULL);
    int configures = !*setting("NO_RUNTIME_CONFIG") && !*setting("ENABLE_NRI_PLUGIN");
    for (int i = 1; i < count; i++) {
        fprintf(stderr, "argument %s\n", arguments[i]);
        if (!strcmp(arguments[i], "--no-runtime-config")) configures = 0;
    }

    chdir(setting("ROOT"));
    unlink("toolkit/nvidia-container-runtime");
    fputs("Removed the old installation\n", stderr);
    while (access("/hold", F_OK) == 0) usleep(10000);
    if (access("/broken", F_OK) == 0) return 1;
    mkdir("toolkit", 0755);
    STORE("toolkit/nvidia-container-runtime", "%d", getpid());

    char *config = setting("RUNTIME_CONFIG"), *drop_in = setting("RUNTIME_DROP_IN_CONFIG"), *before = load(config);
    int hook = !strcmp(setting("CRIO_CONFIG_MODE"), "hook"), containerd = !strcmp(setting("RUNTIME"), "containerd");
    if (configures && hook) {
        STORE(HOOK, "nvidia");
    } else if (configures) {
        /* The real one does this whenever it loses a race for containerd's process ID. */
        if (strcmp(setting("RUNTIME_RESTART_MODE"), "none")) return 0;
        if (!containerd) {
            STORE(*drop_in ? drop_in : config, *drop_in ? "nvidia = true" : "{\"runtimes\": {\"nvidia\": {}}}");
        } else if (!*drop_in) {
            STORE(config, "%s" HANDLER, before, "cri");
        } else {
            char *source = load(setting("RUNTIME_CONFIG_SOURCE") + strlen("file="));
            int is_old = strstr(source, "version = 2") != NULL;
            STORE(drop_in, "%s" HANDLER, source, is_old ? "'io.containerd.grpc.v1.cri'" : "'io.containerd.cri.v1.runtime'");
            /* It drops comments, so a file that it has written is never the same. */
            STORE(config, "%s%s\n", strstr(before, "imports") ? "" : IMPORT, before + (*before == '#' ? strcspn(before, "\n") : 0));
        }
    }
    if (*setting("NO_DAEMON")) return 0;
    fputs("level=info msg=\"Waiting for signal\"\n", stderr);

    int signal;
    sigwait(&signals, &signal);
    if (configures && hook) unlink(HOOK);
    else if (configures && !*drop_in) STORE(config, "%s", before);
    else if (configures && containerd) unlink(drop_in);
    return 0;
}
