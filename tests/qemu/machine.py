"""A virtual machine with Debian's kernel, cgroup v2 and systemd, that runs one script as root and stops.

Its programs are this machine's, shared read-only under a scratch disk. It has no network device.
"""

import lzma
import os
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

_PACKAGES = {
    "qemu-system-x86_64": "qemu-system-x86",
    "busybox": "busybox-static",
    "cpio": "cpio",
    "mkfs.ext4": "e2fsprogs",
    "systemd-run": "systemd",
    "dbus-daemon": "dbus-user-session and libpam-systemd",
}
_MODULES = ["virtio_pci", "virtio_blk", "9pnet_virtio", "9p", "crc32c_generic", "ext4", "overlay"]
# This machine's own services and disks stay out of it, and nothing clears /tmp, which may hold the project.
_MASKED = ["systemd-tmpfiles-setup", "systemd-tmpfiles-clean", "systemd-firstboot", "systemd-binfmt"]
_INIT = """#!/busybox sh
set -e
/busybox mkdir -p /bin /dev /proc /lower /scratch /merged
/busybox mount -t proc proc /proc
/busybox --install -s /bin
export PATH=/bin
mount -t devtmpfs dev /dev
for module in /modules/*; do insmod $module; done
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /lower
mount -t ext4 /dev/vda /scratch
cp -a /upper /scratch/upper
mkdir /scratch/work
mount -t overlay -o lowerdir=/lower,upperdir=/scratch/upper,workdir=/scratch/work root /merged
mount -t tmpfs -o mode=755 units /merged/etc/systemd/system
cp /check.service /merged/etc/systemd/system
: > /merged/etc/fstab
rm -f /merged/.dockerenv
exec switch_root /merged /lib/systemd/systemd
"""
_UNIT = """[Unit]
Wants=dbus.service systemd-logind.service systemd-user-sessions.service
After=dbus.service systemd-logind.service systemd-user-sessions.service
SuccessAction=poweroff-immediate
FailureAction=poweroff-immediate

[Service]
ExecStart=/bin/sh /check.sh
StandardOutput=tty
"""


def tool(name):
    if found := shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin:/sbin"):
        return found
    sys.exit(f"There is no {name} here. On Debian, install {_PACKAGES[name]}.")


def check_tools():
    if os.uname().machine != "x86_64":
        sys.exit("The virtual machine runs this machine's programs, so this must be x86-64.")
    for name in _PACKAGES:
        tool(name)
    if b"/ld-linux" in Path(tool("busybox")).read_bytes()[:4096]:
        sys.exit("This busybox needs shared libraries. On Debian, install busybox-static.")


def fetch_kernel(cache):
    """A folder with Debian's kernel package unpacked in it."""
    if (folder := cache / "kernel").exists():
        return folder
    advice = "Pass --kernel FOLDER, with Debian's linux-image package unpacked in it."
    if not shutil.which("apt-get"):
        sys.exit(f"There is no apt-get to fetch a kernel with. {advice}")
    listed = subprocess.run(
        ["apt-cache", "depends", "linux-image-amd64"], capture_output=True, text=True, check=False
    )
    if not (package := re.search(r"linux-image-\d\S+", listed.stdout)):
        sys.exit(f"apt knows no linux-image-amd64; `apt-get update` may help. {advice}")
    cache.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=cache) as draft:
        if subprocess.run(["apt-get", "download", package[0]], cwd=draft, check=False).returncode:
            sys.exit(f"Could not fetch {package[0]}; `apt-get update` may help. {advice}")
        subprocess.run(["dpkg-deb", "-x", *Path(draft).glob("*.deb"), f"{draft}/kernel"], check=True)
        os.rename(f"{draft}/kernel", folder)
    return folder


def _modules(kernel, release):
    """Each after those that it depends on. One that has no file is built in."""
    folders = [kernel / prefix / "modules" / release for prefix in ("lib", "usr/lib")]
    files = {
        path.name.partition(".")[0].replace("-", "_"): path
        for folder in folders
        for path in folder.rglob("*.ko*")
    }
    loaded = {}

    def load(name):
        if name in files and name not in loaded:
            code = files[name].read_bytes()
            code = lzma.decompress(code) if files[name].suffix == ".xz" else code
            for needed in re.search(rb"\0depends=([^\0]*)", code)[1].decode().split(","):
                load(needed.replace("-", "_"))
            loaded[name] = code

    for name in _MODULES:
        load(name)
    return loaded.values()


class Machine:
    def __init__(self, kernel, folder):
        if not (images := sorted(kernel.glob("boot/vmlinuz-*"))):
            sys.exit(f"There is no boot/vmlinuz-* in {kernel}.")
        self._image, self._folder, self._start = images[-1], folder, folder / "start"
        self.release = self._image.name.removeprefix("vmlinuz-")
        (self._start / "modules").mkdir(parents=True)
        for number, code in enumerate(_modules(kernel, self.release)):
            (self._start / "modules" / f"{number:02}.ko").write_bytes(code)
        shutil.copy(tool("busybox"), self._start / "busybox")
        (self._start / "check.service").write_text(_UNIT)
        (self._start / "init").write_text(_INIT)
        (self._start / "init").chmod(0o755)

    def place(self, path):
        """Where to put what the machine is to see at `path`. There, any user may enter the folders above."""
        upper = self._start / "upper"
        for parent in reversed(Path(path).parents):
            (folder := upper / parent.relative_to("/")).mkdir(exist_ok=True)
            folder.chmod(0o1777 if parent == Path("/tmp") else 0o755)
        return upper / Path(path).relative_to("/")

    def run(self, script):
        """Yields the lines of its console."""
        self.place("/check.sh").write_text(script)
        names = b"\0".join(os.fsencode(path.relative_to(self._start)) for path in self._start.rglob("*"))
        with open(initrd := self._folder / "initrd", "wb") as file:
            words = [tool("cpio"), "--quiet", "-o0", "-H", "newc", "-R", "0:0"]
            subprocess.run(words, input=names, stdout=file, cwd=self._start, check=True)
        subprocess.run(
            [tool("mkfs.ext4"), "-q", disk := self._folder / "disk", "4G"], capture_output=True, check=True
        )
        boot = ["console=ttyS0", "loglevel=1", "panic=-1", "mitigations=off", "systemd.unit=check.service"]
        boot += ["systemd.show_status=error", *(f"systemd.mask={name}.service" for name in _MASKED)]
        words = [
            *(tool("qemu-system-x86_64"), "-nodefaults", "-no-reboot", "-nic", "none", "-m", "3G"),
            # Its clock counts instructions, 2 ns each, so a busy machine here times nothing out there.
            *("-accel", "tcg", "-icount", "shift=1", "-cpu", "Nehalem"),
            *("-display", "none", "-serial", "stdio", "-kernel", self._image, "-initrd", initrd),
            *("-append", " ".join(boot), "-drive", f"file={disk},if=virtio,format=raw,cache=unsafe"),
            *("-virtfs", "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap"),
        ]
        with subprocess.Popen(
            words, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True, errors="replace"
        ) as qemu:
            try:
                yield from qemu.stdout
            finally:
                qemu.kill()
