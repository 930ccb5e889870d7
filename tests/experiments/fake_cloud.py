"""Stands in for `gcloud`, and for the tools on a slice of two hosts, each of which is a folder.

Remote commands really run. Time passes only in `list`, and every call waits until each host's job
has ended or is held in `attn-jax train`, so that nothing depends on the machine's speed.
"""

import fcntl
import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

CLOUD = Path(os.environ.get("FAKE_CLOUD", "."))
HOSTS = [CLOUD / "hosts" / name for name in ("w0", "w1")]
# From gcloud's reference pages, and no more than a script like ours could need.
FLAGS = {
    "create": {"accelerator-type", "version", "spot", "scopes", "labels", "description"},
    "list": {"format"},
    "delete": set(),
    "ssh": {"worker", "command", "ssh-flag"},
    "scp": {"worker", "scp-flag"},
}
ERRORS = {
    "capacity": '{"code": 8, "message": "There is no more capacity in the zone \\"z\\""}',
    "quota": "RESOURCE_EXHAUSTED: Quota limit 'TPUV5sPreemptibleLitepodPerProject' exceeded.",
    "permission": "PERMISSION_DENIED: Permission 'tpu.nodes.create' denied",
    "offline": "gcloud crashed (ConnectionError): Max retries exceeded",
}


def note(name, *what):
    with (CLOUD / name).open("a") as file:
        file.write(json.dumps(what) + "\n")


def signal_script(number):
    os.kill(int((CLOUD / "script.pid").read_text()), number)


def wait_until(condition):
    deadline = time.monotonic() + 100
    while not condition():
        if time.monotonic() > deadline:
            sys.exit("The fake cloud has waited too long.")
        time.sleep(0.005)


def is_idle(host):
    with (host / "lock").open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
    return True


def end_training(host, how):
    """With an exit status, or "killed", as is the whole job when its host goes down."""
    if (host / "held").exists():
        (host / "ending").write_text(str(how))
        (host / "held").unlink()
        wait_until(lambda: is_idle(host))


def on_host(tool, *arguments):
    host, cloud = Path.home(), json.loads((CLOUD / "state.json").read_text())
    note(f"{host.name}.jsonl", tool, *arguments)
    if tool == "python3":
        if arguments[:3] == ("-m", "uv", "venv"):
            Path(".venv/bin").mkdir(parents=True)
            for name in ("pip", "attn-jax"):
                Path(".venv/bin", name).symlink_to(CLOUD / "bin" / name)
        return 0
    step = "install" if tool == "pip" else arguments[0]
    print(f"the words of {step}", flush=True)
    if step != "train":
        return int(cloud.get("broken") == step)
    note("seen.jsonl", os.environ["TFDS_DATA_DIR"], Path("mine.toml").read_text(), os.listdir())
    (host / "held").touch()
    wait_until(lambda: not (host / "held").exists())
    if (how := (host / "ending").read_text()) == "killed":
        os.killpg(0, signal.SIGKILL)  # its own: `gcloud` gave each command a new session
    return int(how)


def pass_time(cloud):
    """The next of the test's `events`, once the hosts have begun to train."""
    if not (cloud["events"] and all((host / "log").exists() for host in HOSTS)):
        return
    if isinstance(cloud["events"][0], list) and not any((h / "held").exists() for h in HOSTS):
        return  # it is meant for the next slice
    event = cloud["events"].pop(0)
    if isinstance(event, list):
        for host, how in zip(HOSTS, event, strict=True):
            if how is not None:
                end_training(host, how)
    elif event == "interrupt":
        signal_script(signal.SIGINT)
    elif event == "offline":
        sys.exit(ERRORS[event])
    elif event == "vanish":
        remove(cloud)
    elif event != "nothing":
        cloud["slice"]["state"] = event


def remove(cloud):
    for host in HOSTS:
        end_training(host, "killed")
    shutil.rmtree(CLOUD / "hosts", ignore_errors=True)
    cloud["slice"] = None


def remote(command, host):
    environment = {"PATH": os.environ["PATH"], "FAKE_CLOUD": str(CLOUD), "HOME": str(host)}
    done = subprocess.run(
        ["bash", "-c", command],
        cwd=host,
        env=environment | {"HOSTNAME": host.name},
        stdout=subprocess.PIPE,  # like ssh, this waits for whatever keeps the pipe open
        start_new_session=True,
    )
    sys.stdout.buffer.write(done.stdout)
    wait_until(lambda: (host / "held").exists() or is_idle(host))
    return done.returncode


def gcloud(cloud, *arguments):
    words = [each for each in arguments if not each.startswith("--")]
    flags = dict(each[2:].partition("=")[::2] for each in arguments if each.startswith("--"))
    alpha = words[0] == "alpha"
    group, (verb, *names) = words[alpha : alpha + 3], words[alpha + 3 :]
    known = FLAGS[verb] | {"zone", "quiet"}
    known |= {"autocheckpoint-enabled"} if alpha and verb == "create" else set()
    if group != ["compute", "tpus", "tpu-vm"] or flags.keys() - known or "zone" not in flags:
        sys.exit(f"ERROR: unrecognized arguments: {arguments}")
    note("calls.jsonl", verb, flags)
    fault = cloud[verb].pop(0) if cloud.get(verb) else None
    if fault in ERRORS:
        sys.exit(f"ERROR: {ERRORS[fault]}")
    if verb == "list":
        assert flags["format"] == "value(name.basename(),state,description)"
        pass_time(cloud)
        print("a-colleagues\tPREEMPTED\t")
        if cloud["slice"]:
            print(*(cloud["slice"][key] for key in ("name", "state", "description")), sep="\t")
        return 0
    if verb == "create":
        if cloud["slice"]:
            sys.exit("ERROR: ALREADY_EXISTS")
        cloud["slice"] = {"name": names[0], "state": "READY", "description": flags["description"]}
        for host in HOSTS:
            host.mkdir(parents=True)
        return ERRORS["offline"] if fault == "dropped" else 0
    assert names[-1].removesuffix(":") == cloud["slice"]["name"]
    if verb == "delete":
        return remove(cloud)
    if cloud["slice"]["state"] != "READY":
        sys.exit("ERROR: the TPU cannot be reached in this state")
    hosts = HOSTS if flags.get("worker") == "all" else HOSTS[:1]
    if verb == "scp":
        for host in hosts:
            for file in names[:-1]:
                shutil.copy(file, host)
        return 0
    if fault == "half":
        return remote(flags["command"], hosts[0]) or 255
    # gcloud runs a command again if its connection drops.
    return max(remote(flags["command"], host) for host in hosts * (1 + (fault == "dropped")))


def main(tool, *arguments):
    if tool != "gcloud":
        return on_host(tool, *arguments)
    cloud = json.loads((CLOUD / "state.json").read_text())
    cloud["calls"] = cloud.get("calls", 0) + 1
    if cloud["calls"] > 80:  # a script that would never end
        signal_script(signal.SIGKILL)
    try:
        return gcloud(cloud, *arguments)
    finally:
        (CLOUD / "state.json").write_text(json.dumps(cloud))
