#!/bin/sh
# Shows a job's scratch in its enroot and pyxis containers, at the same path.
# Install it on every worker:
#
#   ln -s /usr/share/sstage/enroot-hook.sh /etc/enroot/hooks.d/50-sstage.sh
#
# enroot runs it as the job's user, with the job's environment.
set -eu

# The path goes into a line of a mount table, so it must be one plain field.
case ${SSTAGE_DIR-} in
*[[:space:]\\#]*) exit 0 ;;
/*) [ -d "$SSTAGE_DIR" ] || exit 0 ;;
*) exit 0 ;;
esac

# The bind is recursive because cached datasets are read-only mounts inside scratch.
printf '%s %s none x-create=dir,rbind\n' "$SSTAGE_DIR" "$SSTAGE_DIR" >>"$ENROOT_MOUNTS"
