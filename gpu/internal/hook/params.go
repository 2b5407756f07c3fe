package hook

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"runtime"
	"strings"

	"golang.org/x/sys/unix"

	"nvshim/gpu/internal/host/kernel"
	"nvshim/gpu/internal/rootfs"
)

const paramsPath = "/proc/driver/nvidia/params"

// coverParams mounts an edited copy over the container's params file. The copy tells the
// driver's libraries not to create device nodes. The hook has to do this, because runc
// refuses a spec that mounts anything there.
func coverParams(root *rootfs.Root, process, label string) error {
	proc, err := root.Mount("/proc")
	if err != nil {
		return err
	}
	defer proc.Close()
	target, err := proc.OpenPath(strings.TrimPrefix(paramsPath, "/proc"))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	defer target.Close()

	params, err := kernel.Host.Params()
	if err != nil {
		return err
	}
	covered := strings.Replace(params, "ModifyDeviceFiles: 1", "ModifyDeviceFiles: 0", 1)
	if covered == params {
		return nil
	}
	namespace, err := os.Open(process + "/ns/mnt")
	if err != nil {
		return err
	}
	defer namespace.Close()

	done := make(chan error)
	go func() {
		// mountCopy changes the thread's mount namespace. The thread is never unlocked,
		// so that Go ends it with this goroutine and does not reuse it.
		runtime.LockOSThread()
		done <- mountCopy(int(namespace.Fd()), proc.FD(), int(target.Fd()), covered, label)
	}()
	return <-done
}

// mountCopy moves the calling thread into the container's mount namespace, and mounts a
// read-only file with the given content on target. The file is on a tmpfs of its own, so
// nothing is left when the container ends.
//
// Before Linux 6.15, a file can only be bound from an attached mount. The tmpfs is
// therefore mounted on the folder scratch for a moment. No process of the image runs yet.
func mountCopy(namespace, scratch, target int, content, label string) error {
	tmpfs, err := tmpfsWithFile("params", content, label)
	if err != nil {
		return err
	}
	defer unix.Close(tmpfs)
	if err := errors.Join(unix.Unshare(unix.CLONE_FS), unix.Setns(namespace, unix.CLONE_NEWNS)); err != nil {
		return fmt.Errorf("enter the container's mount namespace: %w", err)
	}
	const byDescriptors = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	if err := unix.Fchdir(tmpfs); err != nil {
		return err
	}
	if err := unix.MoveMount(tmpfs, "", scratch, "", byDescriptors); err != nil {
		return fmt.Errorf("attach a tmpfs: %w", err)
	}
	cover := -1
	const restrictions = unix.MS_RDONLY | unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	err = unix.Mount("", ".", "", unix.MS_REMOUNT|unix.MS_BIND|restrictions, "")
	if err == nil {
		cover, err = unix.OpenTree(tmpfs, "params", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
		defer unix.Close(cover)
	}
	if err := errors.Join(err, unix.Unmount(".", unix.MNT_DETACH)); err != nil {
		return fmt.Errorf("bind a file of a tmpfs: %w", err)
	}
	return unix.MoveMount(cover, "", target, "", byDescriptors)
}

// tmpfsWithFile returns the descriptor of a detached tmpfs that holds one file.
func tmpfsWithFile(name, content, label string) (int, error) {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return -1, fmt.Errorf("make a tmpfs: %w", err)
	}
	defer unix.Close(config)
	if label != "" {
		// A kernel without SELinux refuses the option, and needs none.
		_ = unix.FsconfigSetString(config, "context", label)
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return -1, fmt.Errorf("make a tmpfs: %w", err)
	}
	tmpfs, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, 0)
	if err != nil {
		return -1, fmt.Errorf("mount a tmpfs: %w", err)
	}
	fd, err := unix.Openat(tmpfs, name, unix.O_WRONLY|unix.O_CREAT|unix.O_CLOEXEC, 0o444)
	if err == nil {
		file := os.NewFile(uintptr(fd), name)
		_, err = file.WriteString(content)
		err = errors.Join(err, file.Close())
	}
	if err != nil {
		unix.Close(tmpfs)
		return -1, fmt.Errorf("write on a tmpfs: %w", err)
	}
	return tmpfs, nil
}
