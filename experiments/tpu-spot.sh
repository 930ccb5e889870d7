#!/usr/bin/env bash
# Trains on a Spot TPU slice, and makes another after each pre-emption, until the run is finished.
# From the root of a clone, whose tracked files are what the hosts install:
#
#   experiments/tpu-spot.sh ZONE TYPE gs://BUCKET/RUN CONFIG [KEY=VALUE ...]
#
# The hosts work on their own, and this script only looks in once a minute. So it may be stopped at
# any time, and the same command finds the slice again. It must run in macOS's bash 3.2.
set -euo pipefail

# These two run on each host, in its home folder.
job() {
    local arguments=() argument
    while IFS= read -r -d '' argument; do arguments+=("$argument"); done <arguments
    export TFDS_DATA_DIR=${arguments[0]}
    # The images have Python 3.10; uv downloads a newer one. `check` gets a folder beside the run's,
    # where a pre-emption can leave nothing in the run's way.
    (mkdir attn-jax && cd attn-jax && tar -xf ../code.tar &&
        python3 -m pip install --quiet --user uv &&
        python3 -m uv venv --seed --python 3.11 .venv &&
        .venv/bin/pip install --quiet '.[tpu,tfds]' &&
        .venv/bin/attn-jax check --out "${arguments[1]}-check" &&
        .venv/bin/attn-jax train "${arguments[2]}" --out "${arguments[1]}" "${arguments[@]:3}")
    echo "exit $?" >status
}

# Starts the job only once, since gcloud repeats a command whose connection drops.
report() {
    local alive=no state=running
    exec 9>lock # the job inherits it, and so holds it for as long as it lives
    flock -n 9 || alive=yes
    if [ -s status ]; then
        state=$(cat status)
    elif [ $alive = no ] && [ -e log ]; then
        state=lost # as after a reboot
    elif [ $alive = no ]; then
        setsid nohup bash host.sh job >log 2>&1 </dev/null &
    fi
    echo "[$state] $HOSTNAME: $(tail -n 1 log 2>/dev/null)"
}

say() { echo "tpu-spot: $*" >&2; }
die() { say "$*" && exit 2; }
tpu() { gcloud compute tpus tpu-vm "$@" --zone="$zone" --quiet </dev/null; }
everywhere() { tpu ssh "$name" --worker=all --ssh-flag=-oServerAliveInterval=15 --command="$1"; }
reported() { LC_ALL=C grep -Eaq "^\[($1)\]" "$work/report"; }
checksum() { printf '%s\0' "$@" | cksum | cut -d ' ' -f 1; }

[ $# -ge 4 ] || die "usage: $0 ZONE TYPE gs://BUCKET/RUN CONFIG [KEY=VALUE ...]"
zone=$1 type=$2 out=${3%/} config=$4
shift 3
[[ $out == gs://?*/?* ]] || die "The run's folder must be like gs://BUCKET/RUN, not $out."
[ -f pyproject.toml ] || die "Run this from the root of the clone."
if [[ $config == *.toml ]] && { [[ $config == /* ]] || [ -z "$(git ls-files -- "$config")" ]; }; then
    die "The hosts get only tracked files. Give $config from the clone's root, and git add it."
fi
case $type in
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v[234]-*) runtime=tpu-ubuntu2204-base ;;
    *) die "TYPE is like v4-32, v5litepod-16, v5p-8 or v6e-16, not $type." ;;
esac
bucket=${out#gs://} && bucket=gs://${bucket%%/*}
name=attn-jax-$(checksum "$out")
mark=tpu-spot-$(checksum "$type" "$out" "$@")
slices=${MAX_SLICES:-50}

leave() {
    rm -rf "$work"
    [ -z "$paying" ] || say "The slice MAY STILL BE RUNNING, AND BILLED. Repeat this command to" \
        "follow it, or: gcloud compute tpus tpu-vm delete $name --zone=$zone"
}
work=$(mktemp -d) paying=
trap leave EXIT
trap 'exit 130' HUP INT TERM
git update-index -q --refresh # or a file that was only touched makes the next line fail
edited=$(git stash create) # a commit of the uncommitted edits; it changes no file or branch
git archive --output="$work/code.tar" "${edited:-HEAD}"
# As data, so that no shell ever reads the overrides.
printf '%s\0' "${TFDS_DATA_DIR:-$bucket/tfds}" "$out" "$@" >"$work/arguments"
{ declare -f job report && echo '"$@"'; } >"$work/host.sh"

create() {
    [ "$slices" -gt 0 ] || die "Giving up after MAX_SLICES slices. The same command goes on."
    say "Making $name. It is billed until this script, or you, delete it."
    paying=yes fresh=yes sent='' unwanted='' failures=0 endings=0
    if gcloud alpha compute tpus tpu-vm create "$name" --zone="$zone" --accelerator-type="$type" \
        --version="$runtime" --spot --autocheckpoint-enabled --description="$mark" \
        --scopes=https://www.googleapis.com/auth/cloud-platform --quiet </dev/null 2>"$work/errors"; then
        slices=$((slices - 1))
        return
    fi
    cat "$work/errors" >&2
    grep -Eiq 'no more capacity|insufficient capacity|enough resources|connection' "$work/errors" ||
        refused=yes
}

failed() {
    cat "$work/errors" >&2
    failures=$((failures + 1))
    [ $failures -ge 10 ] || return 0
    say "Cannot $1."
    # A slice that may be training is left alone: the fault may be this machine's.
    if [ -n "$fresh" ] && [ -z "$sent$unwanted" ]; then finish 1; else exit 1; fi
}

finish() { result=$1 unwanted=yes failures=0; }

follow() {
    local all=yes
    refused=
    if [ -z "$sent" ]; then
        tpu scp "$work"/{code.tar,arguments,host.sh} "$name:" --worker=all \
            --scp-flag=-oServerAliveInterval=15 2>"$work/errors" || { failed "copy to $name" && return; }
        sent=yes
    fi
    everywhere "bash host.sh report" >"$work/report" 2>"$work/errors" || all=
    cat "$work/report"
    if ! reported 'exit [0-9]+|lost'; then
        if [ -n "$all" ]; then failures=0; else failed "reach every host of $name"; fi
    elif [ -n "$all" ] && ! reported 'running|lost|exit [1-9][0-9]*'; then
        say "The run in $out is finished."
        finish 0
    elif [ $((endings += 1)) -le 5 ]; then
        # When one host is pre-empted the others crash, maybe before the slice's state says why.
        say "A host has stopped. Waiting to see whether Google stopped it."
    elif reported 'exit 143|lost'; then
        say "The run was interrupted, as by maintenance."
        unwanted=yes
    elif [ -z "$all" ]; then
        say "A host is gone."
        unwanted=yes
    else
        # shellcheck disable=SC2016 # the hosts expand it
        everywhere 'tail -n 60 log | sed "s/^/$HOSTNAME: /"' 2>/dev/null || true
        say "The run has failed. The end of each host's log is above."
        finish 1
    fi
}

fresh='' sent='' unwanted='' refused='' result='' failures=0 endings=0
while true; do
    if ! listing=$(tpu list --format='value(name.basename(),state,description)'); then
        [ -n "$paying" ] || die "Cannot list the TPUs in $zone."
        say "Cannot see $name, which may be running. Trying again."
        sleep 60
        continue
    fi
    read -r _ state owner <<<"$(awk -v name="$name" '$1 == name' <<<"$listing")"
    paying=
    if [ -n "$state" ]; then
        [ "$owner" = "$mark" ] || die "$name exists, and this very command did not make it. It is" \
            "left as it is, and may be billed: gcloud compute tpus tpu-vm delete $name --zone=$zone"
        paying=yes
    fi
    case $state in PREEMPTED | TERMINATED | STOPPED | UNKNOWN) unwanted=yes ;; esac

    if [ -z "$state" ]; then
        [ -z "$result" ] || exit "$result"
        [ -z "$refused" ] || die "Google refused to make the slice, and not for lack of capacity."
        create
    elif [ -n "$unwanted" ] && [ "$state" != DELETING ]; then
        say "Deleting $name, which is $state."
        tpu delete "$name" 2>"$work/errors" && continue
        failed "delete $name"
    elif [ "$state" = READY ]; then
        follow
        [ -z "$unwanted" ] || continue
    else
        say "$name is $state."
    fi
    sleep 60
done
