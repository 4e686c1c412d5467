/* What sbatch, salloc and srun export without an installed header. Found with dlsym. */

/* For the type of their global `slurm_conf`. */
#include <slurm/slurm.h>

/* The clients' global `opt`. Its layout changes between releases and is never needed. */
typedef struct slurm_opt slurm_opt_t;

typedef char *(*slurm_option_get_f)(slurm_opt_t *opt, const char *name);
typedef bool (*slurm_option_isset_f)(slurm_opt_t *opt, const char *name);
typedef void (*slurm_xfree_f)(void **allocation);
