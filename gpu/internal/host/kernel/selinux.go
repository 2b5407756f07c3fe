package kernel

// SELinuxEnabled reports whether SELinux is enforcing or permissive. Files have labels in both
// modes, and root can switch between them at any time.
func (r Root) SELinuxEnabled() bool {
	return r.exists("sys/fs/selinux/enforce")
}
