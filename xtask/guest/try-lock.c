/* Locks the open file that is its standard input, or fails. Debian's busybox has no flock. */
#include <sys/file.h>
#include <unistd.h>

int main(void)
{
	return flock(STDIN_FILENO, LOCK_EX | LOCK_NB) != 0;
}
