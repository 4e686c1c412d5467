//! The shipped configs load, and say what their comments say.

use sstage_site::config::Config;
use sstage_site::volume::{Kind, MountTable};

use crate::{in_checkout, read};

fn parse(text: &str) -> Config {
    Config::parse(text, "sstage.toml".as_ref()).unwrap()
}

fn example(site: &str) -> Config {
    parse(&read(&format!("packaging/examples/{site}.toml")))
}

fn kind_at(config: &Config, path: &str) -> Option<Kind> {
    config.volume_of(path.as_ref(), &MountTable::default()).map(|volume| volume.kind)
}

#[test]
fn each_example_describes_its_kind_of_site() {
    assert_eq!(in_checkout("packaging/examples").read_dir().unwrap().count(), 4);

    let cloud = example("cloud");
    let kinds = ["/pfs/a", "/home/a", "/datasets/a"].map(|path| kind_at(&cloud, path));
    assert_eq!(kinds, [Kind::Pfs, Kind::Sfs, Kind::Dataset].map(Some));

    let campus = example("campus");
    assert_eq!(kind_at(&campus, "/common/datasets/a"), Some(Kind::Dataset));
    assert_eq!(kind_at(&campus, "/common/a"), Some(Kind::Pfs));

    assert_eq!(example("diskless").cache.max_size.of(1 << 40), 0);

    let filestore = example("filestore");
    assert_eq!(kind_at(&filestore, "/gcs/any-bucket/a"), Some(Kind::Object));
    assert_eq!(kind_at(&filestore, "/gcs/datasets/a"), Some(Kind::Dataset));
}

/// The annotated file, with its keys in force.
pub fn template() -> String {
    let text = read("packaging/sstage.toml");
    let is_prose = |line: &&str| line.starts_with("# ") || *line == "#";
    let keys = text.lines().filter(|line| !is_prose(line)).map(|line| line.trim_start_matches('#'));
    keys.collect::<Vec<_>>().join("\n")
}

#[test]
fn the_annotated_config_shows_the_true_defaults() {
    let (shown, default) = (parse(&template()), parse(&read("packaging/sstage.toml")));
    let settings = |config: &Config| {
        let Config { enabled, slurm_bin, scratch, cache, tmp, prune, .. } = config;
        format!("{:?}", (enabled, slurm_bin, scratch, cache.max_size, tmp, prune.grace))
    };
    assert_eq!(settings(&shown), settings(&default));
    assert_eq!(settings(&default), settings(&Config::default()));
}
