/* Lets slurm-spank compile against Slurm before 23.11. sstage never calls the function. */
#include_next <slurm/spank.h>

#if SLURM_VERSION_NUMBER < SLURM_VERSION_NUM(23, 11, 0)
spank_err_t spank_prepend_task_argv(spank_t spank, int argc, const char *argv[]);
#endif
