/* A plugin whose prolog does nothing: what Slurm takes for any plugin that has one. */
#include <slurm/spank.h>

SPANK_PLUGIN(empty, 1);

int slurm_spank_job_prolog(spank_t spank, int argc, char **argv) { return ESPANK_SUCCESS; }
