# packaging/build.sh fills this in, and hands over the finished tree.
%global debug_package %{nil}
%global __os_install_post %{nil}
%global _build_id_links none
%global __provides_exclude_from ^/usr/lib/sstage/

Name: sstage
Version: @VERSION@
Release: 1.slurm@RELEASE@%{?dist}
Summary: Stage Slurm jobs' data to node-local disks
License: MIT OR Apache-2.0
Requires: slurm >= @RELEASE@, slurm < @BEYOND@
Recommends: squashfs-tools, squashfuse
Suggests: sudo

%description
A SPANK plugin, with prolog and epilog helpers, that copies a job's data to
each node's own disk before the job starts, stops storage mistakes at
submission, and cleans up afterwards.

This build is for Slurm @RELEASE@. Installing it enables nothing.

%install
cp -a %{tree}/. %{buildroot}

%files
/usr/bin/sstage
/usr/lib/sstage
/usr/lib/systemd/system/sstage-*
/usr/libexec/sstage
/usr/share/sstage
/usr/share/bash-completion/completions/sstage
/usr/share/fish/vendor_completions.d/sstage.fish
/usr/share/zsh/site-functions/_sstage
%doc /usr/share/man/man*/*
%doc /usr/share/doc/sstage
%license /usr/share/licenses/sstage
