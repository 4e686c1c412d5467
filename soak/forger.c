/* Takes sstage's place in sbatch, and sends $FORGED to the prolog and the epilogs unchecked. */
#include <slurm/spank.h>
#include <stdlib.h>

SPANK_PLUGIN(forger, 1)

int slurm_spank_init_post_opt(spank_t spank, int argc, char **argv)
{
    return spank_job_control_setenv(spank, "SSTAGE_REQUEST", getenv("FORGED"), 1) ? -1 : 0;
}
