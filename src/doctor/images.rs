//! How this node would mount an image of each format.

use super::{Finding, Site};
use sstage_site::image::ImageFormat;
use sstage_sys::command;

const CHECK: &str = "images";

pub fn check(site: &Site) -> Finding {
    let has_device = std::path::Path::new("/dev/fuse").exists();
    let (by_fuse, unpacked): (Vec<_>, Vec<_>) = ImageFormat::ALL
        .into_iter()
        .partition(|format| has_device && command::exists(format.fuse_program()));
    let names = |formats: &[ImageFormat], name: fn(ImageFormat) -> &'static str| {
        formats.iter().map(|format| name(*format)).collect::<Vec<_>>().join(" and ")
    };
    let trusts = site.config.volumes.iter().any(|volume| volume.trusted_images);
    if trusts && !std::path::Path::new("/dev/loop-control").exists() {
        return Finding::warning(
            CHECK,
            "a volume has trusted_images, but there is no /dev/loop-control for the kernel to mount them",
            "modprobe loop",
        );
    }
    let mut parts = Vec::from_iter(trusts.then(|| "the kernel mounts trusted images".to_string()));
    parts.extend(
        (!by_fuse.is_empty())
            .then(|| format!("FUSE mounts {}", names(&by_fuse, ImageFormat::name))),
    );
    parts.extend((!unpacked.is_empty()).then(|| {
        format!(
            "without /dev/fuse and {}, others are unpacked",
            names(&unpacked, ImageFormat::fuse_package)
        )
    }));
    let finding = if by_fuse.is_empty() && !trusts { Finding::unused } else { Finding::ok };
    finding(CHECK, parts.join("; "))
}
