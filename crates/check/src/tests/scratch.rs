//! What a job does with the copies in its scratch.

use super::Lab;

fn staging(entry: &str, body: &str) -> String {
    format!("#SBATCH -N2 --stage-to-scratch={entry}\n{body}")
}

#[test]
fn a_cache_or_a_write_in_a_read_only_copy_is_pointed_out() {
    let lab = Lab::new();
    let body = "export HF_HOME=$SSTAGE_DIR/data/hf\nsrun python t";
    lab.finds(
        "warning",
        "cache-on-dataset",
        &[
            (
                &staging("@/pfs/data::cache", body),
                "the copy of @/pfs/data, which `cache` makes read-only",
            ),
            (&staging("@/pfs/data/*.tar:./data:cache+extract", body), "`nocache`"),
            (&staging("@/pfs/data::background", body), "`background`"),
            (&staging("@/pfs/image.sqsh:data:mount", body), "`mount`"),
        ],
    );
    lab.finds(
        "warning",
        "write-to-read-only",
        &[(&staging("@/pfs/data::cache", "touch $SSTAGE_DIR/data/a"), "`nocache`")],
    );
    lab.is_silent(&[
        &staging("@/pfs/data", body),
        &staging("@/pfs/data:data2:cache", body),
        &staging("@/pfs/data/*.tar::cache", body),
        &staging("@/pfs/data/*.tar:data:cache,@/pfs/image.sqsh:data/", body),
        &staging("@/pfs/data::cache", "mkdir -p $SSTAGE_DIR/data"),
    ]);
    Lab::new().configured("cache.max_size = 0").is_silent(&[&staging("@/pfs/data::cache", body)]);

    let mut lab = Lab::new();
    lab.config = lab.config.replacen("kind = \"pfs\"", "kind = \"pfs\", cache = true", 1);
    lab.finds("warning", "cache-on-dataset", &[(&staging("@/pfs/data", body), "`nocache`")]);
    lab.is_silent(&[&staging("@/pfs/data::nocache", body)]);
}

#[test]
fn an_index_that_only_rank_0s_node_would_have_is_pointed_out() {
    let lab = Lab::new();
    let train = "t --data-cache-path $SSTAGE_DIR/index";
    lab.finds(
        "warning",
        "node-local-index",
        &[
            (
                &format!("#SBATCH --nodes=4\nmkdir $SSTAGE_DIR/index; srun {train}"),
                "with --data-cache-path @/pfs/home/index",
            ),
            (&format!("#SBATCH -N2-8\nsrun -N $SLURM_NNODES bash -c '{train}'"), "job.sh:3"),
            (
                "srun -N2 t model.data.index_mapping_dir=@/tmp/i",
                "index_mapping_dir=@/pfs/home/index",
            ),
        ],
    );
    lab.is_silent(&[
        &format!("\nsrun {train}"),
        &format!("#SBATCH -N1-2\nsrun {train}"),
        &format!("#SBATCH -N2\nsrun -N1 bash -c '{train}'; srun -n1 {train}"),
        &format!("#SBATCH -N2\nsrun cp -r @/pfs/data $SSTAGE_DIR/index; srun {train}"),
        &staging("@/pfs/data:index", &format!("srun {train}")),
        "srun -N2 t --data-cache-path @/pfs/out",
    ]);
}

#[test]
fn so_is_megatrons_default_place_beside_staged_data() {
    let lab = Lab::new();
    let job = |flags: &str| {
        staging("@/pfs/data", &format!("srun t --data-path 0.5 $SSTAGE_DIR/data/text {flags}"))
    };
    lab.finds(
        "warning",
        "node-local-index",
        &[(&job("--train-iters 9"), "with --data-cache-path @/pfs/home/index")],
    );
    lab.is_silent(&[&job("--epochs 9"), &job("--train-iters 9 --data-cache-path @/pfs/out")]);
    lab.write("@/pfs/data/text/cache/made-before", "");
    lab.is_silent(&[&job("--train-iters 9")]);
}

#[test]
fn a_directive_may_name_scratch_by_its_variable_only_where_scratch_is_meant() {
    let lab = Lab::new();
    lab.is_silent(&[
        "#SBATCH --stage-out=$SSTAGE_DIR/out:res\nt --save $SSTAGE_DIR/out",
        "#SBATCH --stage-to-scratch=@/pfs/data:${SLURM_TMPDIR}/in\n",
    ]);
    lab.finds(
        "warning",
        "unexpanded-directive",
        &[
            (
                "#SBATCH --stage-out=$SSTAGE_DIR/out:$RESULTS\n",
                "sbatch --stage-out=\"out:$RESULTS\"",
            ),
            (
                "#SBATCH --stage-out=out:$SLURM_SUBMIT_DIR/$SLURM_JOBID\n",
                "write --stage-out=out:@/pfs/home/%j",
            ),
            ("#SBATCH -o $SSTAGE_DIR/log\n", "set only inside the job"),
        ],
    );
}
