# make            build everything against this machine's Slurm headers (or SLURM_INCLUDE=DIR)
# make install    lay the files down under DESTDIR and PREFIX; make uninstall takes them away
# make deb, rpm   build a package in target/packages
# make demo       run a job on a throwaway cluster (DATA=DIR stages your own data; PROFILE=release optimises)
# make demo-shell get a prompt in that cluster
# make test       run the unit and end-to-end tests (SUITE=trixie uses that release's Slurm)
# make bench      measure speed (ONLY=SUITE, SCALE=0.5, ROUNDS=1, SCRIPTS=DIR; PUBLISH=1 updates the docs)
# make test-install   try the packages, `make install` and `cargo install`
# make test-containers   run the tests with Apptainer and pyxis's stand-in (needs micromamba, mamba or conda)
# make test-objects   run the tests of object stores, with SeaweedFS (needs the same)
# make test-loaders   run real data loaders, from PyPI, on staged data
# make test-workflows   run the recipes for Snakemake, submitit and slurmrestd, with the real tools
# make test-recipes   run all the recipes of the docs (PACKAGE=FILE takes sstage from that deb or rpm)
# make test-upgrade   upgrade a cluster from the last release, which is built from git's history
# make test-vm    run the tests that need systemd, cgroups and NFS, in an emulated machine (x86-64)
# make test-dependencies   check the libraries' licences (CHECKS=advisories: known flaws, from GitHub)
# make test-old-kernel   run the tests without the system calls that Linux 4.18 lacks
# make soak       throw faults at JOBS=1000 jobs, chosen by SEED=1
# make soak-vm    the same with JOBS=200, in the emulated machine
# make fuzz       fuzz each parser (ONLY=TARGET) for FUZZ_SECONDS=60
# make lint       check formatting and run the linters

PREFIX ?= /usr/local
PROFILE ?= release
CARGO ?= cargo
TARGET := $(abspath $(or $(CARGO_TARGET_DIR),target))
BUILT = $(TARGET)/$(PROFILE)
OPTIMISED = $(if $(filter release,$(PROFILE)),--release)
TO = $(DESTDIR)$(PREFIX)
AS_ROOT := $(if $(filter 0,$(shell id -u)),,sudo -E env "PATH=$(PATH)")

# Throwaway clusters run this machine's Slurm. If it has none, they get its distribution's, in a
# root of their own.
HOST_SLURM := $(shell PATH=/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin; \
    command -v slurmctld >/dev/null && command -v slurmd >/dev/null && \
    command -v munged >/dev/null && ls /usr/include/slurm/spank.h /usr/local/include/slurm/spank.h 2>/dev/null)
# The emulated machine is Debian 13, whatever this one is.
ifneq ($(filter test-vm vm-build soak-vm,$(MAKECMDGOALS)),)
override SUITE := trixie
endif
SUITE ?= $(if $(HOST_SLURM),,$(shell . /etc/os-release; echo $${UBUNTU_CODENAME:-$$VERSION_CODENAME}))
SLURM_ROOT ?= $(if $(SUITE),/var/cache/sstage/$(SUITE))
export SUITE SLURM_ROOT

# Targets that build for a throwaway cluster use its headers.
FOR_CLUSTER := bench test test-e2e test-containers test-objects test-install test-loaders loaders-build test-workflows workflows-build test-recipes test-upgrade test-vm vm-build test-build released-build soak soak-vm demo demo-shell lint
$(FOR_CLUSTER): export SLURM_INCLUDE ?= $(if $(SLURM_ROOT),$(SLURM_ROOT)/usr/include/only-slurm)
BUILD = $(if $(SLURM_INCLUDE),BINDGEN_EXTRA_CLANG_ARGS="-isystem $(SLURM_INCLUDE)") $(CARGO)
CC_PLUGIN = $(CC) -shared -fPIC -Wall $(if $(SLURM_INCLUDE),-isystem $(SLURM_INCLUDE))
THROUGH_SUDO = --config 'target."cfg(unix)".runner=["sudo","-E","env","PATH=$(PATH)"]'
TEST = SSTAGE_TEST_BUILT=1 $(BUILD) test --workspace --no-fail-fast $(if $(AS_ROOT),$(THROUGH_SUDO))
# A cluster test spends most of its time waiting for Slurm, so a core has room for two.
export RUST_TEST_THREADS ?= $(shell echo $$((2 * $$(nproc))))
# What follows goes to the test programs, and not to cargo.
HARNESS = $(if $(filter --,$(TESTS)),,--)

.PHONY: all programs demo-setup fuzz test-dependencies test-old-kernel install uninstall deb rpm $(FOR_CLUSTER)

all:
	$(BUILD) build --workspace $(OPTIMISED)

# Builds only if nothing is built, so that `sudo make install` needs no cargo.
$(BUILT)/libspank_sstage.so:
	$(MAKE) all

install: $(BUILT)/libspank_sstage.so
	packaging/install.sh "$(BUILT)" "$(PREFIX)" "$(DESTDIR)"

uninstall:
	cd "$(TO)" && rm -rf bin/sstage lib/sstage libexec/sstage share/sstage share/doc/sstage \
	    lib/systemd/system/sstage-* share/man/man[157]/sstage[-.]* share/zsh/*/_sstage \
	    share/bash-completion/completions/sstage share/fish/vendor_completions.d/sstage.fish

deb rpm:
	tools/setup.sh build $@
	$(MAKE) all
	packaging/build.sh $@ "$(BUILT)" "$(TARGET)/packages"

# An unoptimised build is ready several times sooner, and `make test` then reuses it.
demo demo-shell: PROFILE = debug
demo demo-shell:
	tools/setup.sh build
	$(MAKE) -j2 demo-setup programs PROFILE=$(PROFILE)
	$(MAKE) all PROFILE=$(PROFILE)
	$(AS_ROOT) env PROFILE=$(PROFILE) examples/demo/run.sh $@ $(if $(DATA),"$(DATA)")

demo-setup:
	tools/setup.sh cluster $(if $(DATA),,demo)

# All but the plugin, so it need not wait for Slurm's headers. Cargo picks its own number of jobs.
programs:
	MAKEFLAGS= $(CARGO) build --workspace --bins $(OPTIMISED)

# Containers and object stores need conda, the loaders and workflows PyPI, the upgrade git's history and the machine QEMU, so they have their own targets.
# Those look in every test program, so that they run exactly what is left out here.
test:
	tools/setup.sh build cluster test
	$(MAKE) test-build
	$(TEST) $(TESTS) $(HARNESS) --skip containers:: --skip objects:: --skip loaders:: --skip workflows:: --skip upgrade:: --skip vm::

test-e2e:
	tools/setup.sh build cluster test apptainer objects
	$(MAKE) test-build
	$(TEST) --test e2e $(TESTS) $(HARNESS) --skip loaders:: --skip workflows:: --skip upgrade:: --skip vm::

test-containers:
	tools/setup.sh build cluster test apptainer
	$(MAKE) test-build
	$(TEST) containers::$(TESTS)

test-objects:
	tools/setup.sh build cluster test objects
	$(MAKE) test-build
	$(TEST) objects::$(TESTS)

test-loaders:
	tools/setup.sh build cluster test
	$(MAKE) loaders-build
	$(TEST) loaders::$(TESTS)

loaders-build: test-build
	tools/setup.sh loaders
	tools/loaders.sh "$(TARGET)/loaders"

test-workflows:
	tools/setup.sh build cluster test
	$(MAKE) workflows-build
	$(TEST) workflows::$(TESTS)

workflows-build: test-build
	tools/setup.sh workflows
	$(AS_ROOT) tools/workflows.sh "$(TARGET)/workflows"

# Each of these tests also belongs to one of the targets above.
test-recipes:
	tools/setup.sh build cluster test apptainer objects $(if $(filter %.rpm,$(PACKAGE)),rpm)
	$(MAKE) workflows-build
	$(if $(PACKAGE),SSTAGE_TEST_PACKAGE="$(abspath $(PACKAGE))") $(TEST) --test e2e recipes::$(TESTS)

test-upgrade:
	tools/setup.sh build cluster test
	$(MAKE) released-build
	$(TEST) upgrade::$(TESTS)

# An emulated machine keeps a core busy.
test-vm: vm-build
	RUST_TEST_THREADS=$$(nproc) $(TEST) --test e2e -- $(addprefix vm::,$(or $(TESTS),""))

vm-build:
	tools/setup.sh build cluster test deb vm
	$(MAKE) -j2 all $(TARGET)/vm/image/memory
	rm -rf "$(TARGET)/vm/package"
	packaging/build.sh deb "$(BUILT)" "$(TARGET)/vm/package"

$(TARGET)/vm/image/memory: $(TARGET)/tools/slowfs $(wildcard tools/vm*.sh tools/cluster-*.sh) tools/slurm-root.sh
	$(AS_ROOT) tools/vm-image.sh "$(TARGET)/tools" "$(@D)"

released-build: test-build
	tools/build-released.sh "$(TARGET)"

# Installs sstage outside the checkout in each way that the docs give, and runs the demo from there.
test-install:
	tools/setup.sh build cluster demo deb rpm
	$(MAKE) all PROFILE=debug
	$(AS_ROOT) tests/install.sh "$(TARGET)"

# What the end-to-end tests put in their clusters. Under plain `cargo test` they run this themselves.
test-build: $(TARGET)/tools/slowfs
	$(CC_PLUGIN) -o $(TARGET)/tools/spank_pyxis.so tools/pyxis-stand-in.c
	$(MAKE) all PROFILE=debug

# libfuse is linked in, as another release's root has another libfuse.
$(TARGET)/tools/slowfs: tools/slowfs.c tools/slowfs-faults.h
	mkdir -p $(@D)
	$(CC) -O2 -Wall -o $@ $< $$(pkg-config --cflags fuse3) -l:libfuse3.a -lpthread -ldl

test-dependencies:
	tools/setup.sh deny
	/var/cache/sstage/cargo-deny/bin/cargo-deny --workspace --locked check $(or $(CHECKS),licenses sources)

test-old-kernel: $(TARGET)/tools/old-kernel
	env CARGO_TARGET_$$(rustc --print host-tuple | tr a-z- A-Z_)_RUNNER="$(AS_ROOT) $<" $(MAKE) test test-containers test-objects

$(TARGET)/tools/old-kernel: tools/old-kernel.c
	mkdir -p $(@D)
	$(CC) -Wall -o $@ $<

# Like the plugin, it is built afresh each time, as SUITE may have changed.
FORGER = $(CC_PLUGIN) -o $(TARGET)/tools/spank_forger.so soak/forger.c

soak: PROFILE = debug
soak:
	tools/setup.sh build cluster test apptainer objects
	$(MAKE) test-build
	$(MAKE) all PROFILE=$(PROFILE)
	$(FORGER)
	$(AS_ROOT) env PROFILE=$(PROFILE) soak/run.sh "$(TARGET)" $(or $(JOBS),1000) $(or $(SEED),1)

soak-vm: vm-build
	$(FORGER)
	$(AS_ROOT) soak/run-vm.sh "$(TARGET)" $(or $(JOBS),200) $(or $(SEED),1)

fuzz:
	tools/setup.sh build
	fuzz/run.sh "$(TARGET)/fuzz" $(or $(FUZZ_SECONDS),60) $(ONLY)

bench:
	tools/setup.sh build cluster bench
	$(MAKE) all $(TARGET)/tools/slowfs PROFILE=release
	$(AS_ROOT) unshare --mount python3 -B -m bench --target "$(TARGET)" $(ONLY) \
	    $(if $(SCALE),--scale $(SCALE)) $(if $(ROUNDS),--rounds $(ROUNDS)) $(if $(PUBLISH),--publish)

PYTHON_FILES = $(shell git ls-files '*.py')
lint:
	tools/setup.sh build cluster lint
	$(CARGO) fmt --all --check
	tools/check_imports.py
	$(BUILD) clippy --workspace --all-targets -- -D warnings
	shellcheck -x $$(git ls-files '*.sh' .ci/run)
	$(TARGET)/linters/bin/ruff check --no-cache $(PYTHON_FILES)
	$(TARGET)/linters/bin/ruff format --no-cache --check $(PYTHON_FILES)
	$(TARGET)/linters/bin/mypy --strict --explicit-package-bases --cache-dir $(TARGET)/linters/cache $(PYTHON_FILES)
