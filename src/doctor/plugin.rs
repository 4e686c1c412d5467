//! The plugin: registered once, before pyxis, built for this Slurm, and with its helpers.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use elf::ElfBytes;
use elf::endian::NativeEndian;

use super::plugstack::PluginLine;
use super::slurm::{self, Release, Role, Slurm};
use super::{Finding, Site};
use sstage_base::message::{quoted, shown};
use sstage_sys::installed::Installed;

const CHECK: &str = "plugin";

pub fn check(site: &Site, slurm: &Slurm, stack: &[PluginLine]) -> Vec<Finding> {
    let ours: Vec<&PluginLine> = stack.iter().filter(|entry| entry.is("sstage")).collect();
    let Some(&entry) = ours.first() else { return vec![not_registered(site, slurm)] };
    let (plugin, file) = (locate(entry, slurm), shown(&entry.file));
    let mut findings = vec![built_for_this_slurm(&plugin, slurm.release)];

    if let Some(second) = ours.get(1) {
        let cause = format!("it is listed twice, in {file} and in {}", shown(&second.file));
        findings.push(Finding::fault(CHECK, cause, "remove one of the lines"));
    }
    if entry.required {
        let cause = "it is `required`, so slurmd will not start after a Slurm upgrade";
        findings.push(Finding::warning(CHECK, cause, format!("write `optional` in {file}")));
    }
    let mut earlier = stack.iter().take_while(|other| !other.is("sstage"));
    if let Some(pyxis) = earlier.find(|other| other.is("pyxis")) {
        findings.push(Finding::fault(
            "order",
            format!(
                "pyxis ({}) loads first, so sstage would run inside containers",
                shown(&pyxis.file)
            ),
            "put sstage's line before pyxis's; in plugstack.conf.d, name its file 00-sstage.conf",
        ));
    } else if stack.iter().any(|other| other.is("pyxis")) {
        findings.push(Finding::ok("order", "sstage loads before pyxis"));
    }
    if let Ok(plugin) = plugin.canonicalize() {
        findings.push(programs(site, &plugin));
    }
    let registered = entry.file.symlink_metadata().and_then(|about| about.modified());
    if slurm::started("slurmd").zip(registered.ok()).is_some_and(|(began, then)| began < then) {
        findings.push(Finding::warning(
            CHECK,
            format!("slurmd is older than {file}, and may not run sstage's prolog and epilog"),
            "systemctl restart slurmd; running jobs go on",
        ));
    }
    findings
}

fn not_registered(site: &Site, slurm: &Slurm) -> Finding {
    let plugstack = slurm.plugstack_file();
    if site.roles == [Role::Controller] {
        return Finding::unused(
            CHECK,
            "not registered; needed here only if users submit from here",
        );
    }
    let folder = plugstack.with_file_name("plugstack.conf.d");
    let link = quoted(&folder.join("00-sstage.conf"));
    let (plugstack, folder) = (shown(&plugstack), shown(&folder));
    Finding::fault(
        CHECK,
        format!("{plugstack} and the files it includes do not list sstage"),
        format!(
            "ln -s {} {link}, and see that {plugstack} has the line `include {folder}/*.conf`",
            quoted(&site.installed.shared("plugstack.conf"))
        ),
    )
}

/// A bare name is looked for in Slurm's own plugin directories.
fn locate(entry: &PluginLine, slurm: &Slurm) -> PathBuf {
    let folders = slurm.value("PluginDir").unwrap_or_default().split(':');
    let mut places = folders.map(|folder| Path::new(folder).join(&entry.plugin));
    places.find(|place| place.exists()).unwrap_or_else(|| entry.plugin.clone())
}

fn built_for_this_slurm(plugin: &Path, running: Release) -> Finding {
    let name = shown(plugin);
    let cause = match std::fs::read(plugin).map(|library| release_of(&library)) {
        Ok(Some(built)) if built == running => {
            return Finding::ok(
                CHECK,
                format!("{name} is registered, and built for Slurm {built}"),
            );
        }
        Ok(Some(built)) => {
            format!("{name} was built for Slurm {built}, so {running} will not load it")
        }
        Ok(None) => format!("{name} is not a Slurm plugin for this machine"),
        Err(error) => sstage_base::message::Problem::io(format!("read {name}"), error).cause,
    };
    Finding::fault(
        CHECK,
        cause,
        format!("build sstage against Slurm {running}'s headers and install it"),
    )
}

/// Reads the `plugin_version` that Slurm would, without running any of the library.
fn release_of(library: &[u8]) -> Option<Release> {
    let elf = ElfBytes::<NativeEndian>::minimal_parse(library).ok()?;
    let (symbols, names) = elf.dynamic_symbol_table().ok()??;
    let is_version =
        |name: u32| names.get(name as usize).is_ok_and(|name| name == "plugin_version");
    let symbol = symbols.iter().find(|symbol| is_version(symbol.st_name))?;
    let section = elf.section_headers()?.get(symbol.st_shndx.into()).ok()?;
    let offset = symbol.st_value.checked_sub(section.sh_addr)? as usize;
    let bytes = elf.section_data(&section).ok()?.0.get(offset..)?.first_chunk()?;
    let version = u32::from_ne_bytes(*bytes);
    Some(Release(version >> 16, version >> 8 & 0xff))
}

/// Root runs these, so nobody else may be able to change them.
fn programs(site: &Site, plugin: &Path) -> Finding {
    let installed = Installed::around(plugin);
    let mut programs = vec![installed.command()];
    if site.is(Role::Worker) {
        programs.extend(["prolog", "epilog"].map(|name| installed.helper(name)));
    }
    if let Some(missing) = programs.iter().find(|program| !is_program(program)) {
        let cause = format!("{} is missing or not executable", shown(missing));
        return Finding::fault(
            "helpers",
            cause,
            "install sstage again, whole and under one PREFIX",
        );
    }
    let is_open = |path: &&Path| {
        path.metadata().is_ok_and(|about| {
            let others_write =
                about.mode() & 0o002 != 0 || (about.mode() & 0o020 != 0 && about.gid() != 0);
            about.uid() != 0 || (others_write && about.mode() & libc::S_ISVTX == 0)
        })
    };
    let files = programs.iter().map(PathBuf::as_path).chain([plugin]);
    match files.flat_map(Path::ancestors).find(is_open).map(quoted) {
        Some(path) if site.is(Role::Worker) => Finding::fault(
            "helpers",
            format!("others than root can change {path}, and root runs sstage from there"),
            format!("chown root {path} && chmod go-w {path}, or install under another PREFIX"),
        ),
        _ => Finding::ok("helpers", "the programs that the plugin runs are in place"),
    }
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|about| about.is_file() && about.mode() & 0o100 != 0)
}
