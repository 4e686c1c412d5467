//! A hint's command or option can be pasted into a shell, whatever its paths hold.

use super::Lab;

#[test]
fn a_path_with_a_space_or_a_substitution_is_quoted() {
    let lab = Lab { slurm_release: (22, 5), ..Lab::new() };
    lab.write("@/pfs/a b/image.sqsh", "");
    lab.write("@/pfs/a b/x,y", "");
    for (job, hint) in [
        ("sbatch -o @/datasets/$(id) job.sh", "--output='@/pfs/home/$(id)'"),
        ("sbatch -o my␣logs/a job.sh", "mkdir -p '@/pfs/home/my logs'"),
        ("srun --stage-out=o␣1:@/datasets/a\\:b true", r#"--stage-out='o 1':"@/pfs/home/a\\:b""#),
        ("srun --stage-to-scratch=@/pfs/a␣b/nothing true", "ls '@/pfs/a b'"),
        ("srun --stage-to-scratch=@/pfs/a␣b/*.tar true", "ls '@/pfs/a b'"),
        ("srun --stage-to-scratch=@/pfs/a␣b/xy true", r#"scratch="@/pfs/a b/x\\,y""#),
        ("srun --stage-to-scratch=@/pfs/dat/*.tar true", "scratch='@/pfs/data/*.tar'"),
        ("srun --container-image=@/pfs/a␣c/image.sqsh true", "='@/pfs/a b/image.sqsh'"),
        ("srun IMAGE --container-mounts=@/pfs/a␣c:/d true", "the mount '@/pfs/a b':/d"),
        ("srun IMAGE --container-mounts=@/pfs/a␣b:ro true", "write '@/pfs/a b':'@/pfs/a b':ro"),
        ("srun IMAGE --container-mounts=@/pfs/a␣b:/d:r0 true", "write '@/pfs/a b:/d:ro'"),
        ("srun IMAGE --container-mounts=@/pfs/a␣b t @/pfs/out", "='@/pfs/a b',@/pfs/out:"),
        ("\nt --save \"@/tmp/a b-$SLURM_JOB_ID\"", "--save '@/pfs/home/a b-'${SLURM_JOB_ID}"),
    ] {
        let said = lab.says(job);
        assert!(
            said.split_once("hint: ").is_some_and(|(_, fix)| fix.contains(hint)),
            "{job}\n{said}"
        );
    }
}
