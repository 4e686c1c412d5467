/*
 * A SPANK plugin for tests that has pyxis's name and options, and starts no container. Where
 * pyxis would start one, it fails the task as pyxis does if the image or a mount source is missing.
 */
#include <slurm/spank.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

SPANK_PLUGIN(pyxis, 1)

enum { IMAGE, MOUNTS, NAME, SAVE, WORKDIR, NO_HOME, COUNT };

static char *values[COUNT];

static int keep(int which, const char *value, int remote)
{
	(void)remote;
	values[which] = strdup(value ? value : "");
	return 0;
}

static struct spank_option options[COUNT] = {
	{"container-image", "IMAGE", "stand-in", 1, IMAGE, keep},
	{"container-mounts", "LIST", "stand-in", 1, MOUNTS, keep},
	{"container-name", "NAME", "stand-in", 1, NAME, keep},
	{"container-save", "PATH", "stand-in", 1, SAVE, keep},
	{"container-workdir", "PATH", "stand-in", 1, WORKDIR, keep},
	{"no-container-mount-home", NULL, "stand-in", 0, NO_HOME, keep},
};

int slurm_spank_init(spank_t spank, int argc, char **argv)
{
	for (int which = 0; which < COUNT; which++)
		spank_option_register(spank, &options[which]);
	return 0;
}

static int is_missing(const char *path)
{
	if (path[0] != '/' || access(path, F_OK) == 0)
		return 0;
	slurm_error("stand-in: %s is missing", path);
	return 1;
}

int slurm_spank_task_init(spank_t spank, int argc, char **argv)
{
	if (!values[IMAGE])
		return 0;
	int missing = is_missing(values[IMAGE]);
	for (char *rest = values[MOUNTS], *entry; (entry = strsep(&rest, ","));)
		missing |= is_missing(strsep(&entry, ":"));
	return -missing;
}
