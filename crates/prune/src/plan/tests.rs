//! No plan removes anything that is promised to stay, whatever the run looks like.

use proptest::prelude::*;
use proptest::test_runner::{Config, RngAlgorithm, TestRng, TestRunner};

use super::*;
use crate::contents::SaveFile;
use crate::run::{RunEntry, gather};
use crate::verdict::Fate;

/// The truth about one save, from which its files are made.
#[derive(Clone, Debug)]
struct Truth {
    time: u64,
    whole: bool,
    resumes: bool,
    known: bool,
    pinned: bool,
    /// By a link beside it, a container's path in the parent, or a link from afar.
    pointed_at: Option<u8>,
}

/// A name, the files of a whole save, and the file that lets it resume. The last of the files is
/// missing from an unfinished save.
const SHAPES: [(&str, [&str; 2], &str); 3] = [
    ("checkpoint-", ["model.safetensors", "trainer_state.json"], "optimizer.pt"),
    ("step_", ["model.safetensors", "random_states_0.pkl"], "optimizer.bin"),
    ("global_step", ["zero.py", "mp_rank_00_model_states.pt"], "zero_optim_states.pt"),
];

fn truth() -> impl Strategy<Value = Truth> {
    use proptest::bool::weighted;
    let pointer = proptest::option::weighted(0.1, 0..3u8);
    (0..20u64, weighted(0.8), weighted(0.5), weighted(0.9), weighted(0.1), pointer).prop_map(
        |(time, whole, resumes, known, pinned, pointed_at)| Truth {
            time,
            whole,
            resumes,
            known,
            pinned,
            pointed_at,
        },
    )
}

fn name_of(shape: usize, number: u64, truth: &Truth) -> String {
    format!("{}{number}{}", SHAPES[shape].0, if truth.known { "" } else { "-merged" })
}

fn pointer(scope: &str, text: String, resolved: bool) -> Pointer {
    let (file, resolved) = (Path::new(scope).join("link"), resolved.then(|| text.clone().into()));
    Pointer { file, scope: scope.into(), role: PointerRole::Target, text: text.into(), resolved }
}

fn build(truths: &BTreeMap<(usize, u64), Truth>, dangling: bool) -> (RunDir, References) {
    let (mut entries, mut pointers, mut references) =
        (Vec::new(), Vec::new(), References::default());
    for (&(shape, number), truth) in truths {
        let name = name_of(shape, number, truth);
        let (_, files, optimizer) = SHAPES[shape];
        let modified = SystemTime::UNIX_EPOCH + Duration::from_secs(truth.time);
        let files =
            files[..1 + usize::from(truth.whole)].iter().chain(truth.resumes.then_some(&optimizer));
        let files = files
            .map(|path| SaveFile { path: path.into(), bytes: 100, disk_bytes: 100, modified })
            .collect();
        if truth.pinned {
            references.pin(format!("/p/run/{name}/pin").into(), "pin".as_ref());
        }
        match truth.pointed_at {
            Some(0) => pointers.push(pointer("/p/run", name.clone(), false)),
            Some(1) => references.add(&pointer("/p", format!("/box/{name}"), false)),
            Some(_) => references.add(&pointer("/afar", format!("/p/run/{name}/x"), true)),
            None => {}
        }
        let (name, obstacle) = (name.into(), None);
        entries.push(RunEntry {
            name,
            is_directory: true,
            may_be_save: true,
            modified,
            files,
            obstacle,
        });
    }
    pointers.extend(dangling.then(|| pointer("/p/run", "gone".into(), false)));
    let (saves, others) = gather(&entries, &[]);
    let (path, touched) = ("/p/run".into(), SystemTime::UNIX_EPOCH);
    let (fault, changed, bytes, self_contained) = (None, touched, 0, true);
    (
        RunDir {
            path,
            saves,
            others,
            pointers,
            fault,
            touched,
            changed,
            bytes,
            disk_bytes: bytes,
            self_contained,
        },
        references,
    )
}

#[test]
fn no_plan_removes_what_is_always_kept() {
    let truths = proptest::collection::btree_map((0..SHAPES.len(), 0..120u64), truth(), 1..30);
    let cases = (truths, 1..4u32, 2..40u64, proptest::bool::weighted(0.1));
    let config = Config { cases: 300, failure_persistence: None, ..Config::default() };
    let mut runner =
        TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha));
    let removals = std::cell::Cell::new(0);
    let outcome = runner.run(&cases, |(truths, keep, every, dangling)| {
        let (run, references) = build(&truths, dangling);
        let rules = KeepRules {
            every: NonZeroU64::new(every),
            ..KeepRules::keeping(keep.try_into().unwrap())
        };
        let plan = plan(&run, &references, &rules, SystemTime::now());
        prop_assert_eq!(plan.saves.len(), truths.len());
        for (&(shape, number), truth) in &truths {
            let name = name_of(shape, number, truth);
            if plan.saves.iter().any(|save| save.name == *name && save.fate == Fate::Keep) {
                continue;
            }
            removals.set(removals.get() + 1);
            prop_assert!(truth.whole && truth.known && !truth.pinned && !dangling, "{name}");
            prop_assert!(truth.pointed_at.is_none() && number % every != 0, "{name}");
            let series =
                truths.iter().filter(|(key, other)| key.0 == shape && other.whole && other.known);
            let higher = series.clone().filter(|(key, _)| key.1 > number);
            let later = series.filter(|(key, other)| (other.time, key.1) > (truth.time, number));
            for newer in [higher.collect::<Vec<_>>(), later.collect()] {
                prop_assert!(newer.len() >= keep as usize, "{name} is among the newest");
                prop_assert!(
                    !truth.resumes || newer.iter().any(|(_, other)| other.resumes),
                    "{name}"
                );
            }
        }
        Ok(())
    });
    outcome.unwrap();
    assert!(removals.get() > 100, "the cases must remove something to show anything");
}
