#!/usr/bin/env bash
# Runs a test program on a CPU that Bochs emulates, as the first process of Debian's Linux.
# usage: emulate.sh FOLDER MODEL PROGRAM [ARGUMENTS]
set -euo pipefail
folder=$1 model=$2 program=$(realpath "$3")
shift 3
mkdir -p "$folder"
cd "$folder"

if [[ ! -e vmlinuz ]]; then
  release=$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p')
  apt-get download -qq "$release"
  dpkg-deb --fsys-tarfile "$release"_*.deb | tar -xO --wildcards './boot/vmlinuz-*' >vmlinuz.part
  mv vmlinuz.part vmlinuz
  rm "$release"_*.deb
fi

rm -rf "$model"
mkdir -p "$model"/{root/lib64,disc}
cd "$model"
cp "$program" root/init
ldd "$program" | grep -o '/[^ ]*' | xargs cp -L -t root/lib64
(cd root && find . | cpio --quiet -o -H newc) >disc/initrd
cp ../vmlinuz /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# Bochs 2.7 misreports parts of the XSAVE area, and Linux would then turn AVX off.
echo "default vmlinuz initrd=initrd console=ttyS0 quiet mitigations=off clearcpuid=xsaves,xsavec,pku,fsrm" \
  "LD_LIBRARY_PATH=/lib64 OMP_WAIT_POLICY=passive -- $*" >disc/isolinux.cfg
genisoimage -quiet -o disc.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 -boot-info-table disc
cat >bochsrc <<END
cpu: model=$model, ips=200000000
memory: guest=1024, host=1024
ata0-master: type=cdrom, path=disc.iso, status=inserted
boot: cdrom
com1: enabled=1, mode=file, dev=console
display_library: term
sound: driver=dummy
log: log
END

touch console
echo continue | TERM=dumb bochs -q -f bochsrc >output 2>&1 &
trap 'pkill -KILL -P $$ || true' EXIT
# The kernel panics when its first process ends, and names the exit code.
until grep -q 'end Kernel panic' console; do
  kill -0 $! || { tail output log; exit 1; }
  sleep 2
done
sed '/exitcode=/q' console
grep -q 'exitcode=0x00000000' console
