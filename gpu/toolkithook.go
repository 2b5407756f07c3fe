package gpu

// HasToolkitHook reports whether the bundle's spec has a hook that calls NVIDIA's toolkit. Docker
// adds such a hook for --gpus, unless it uses CDI.
func HasToolkitHook(dir string) (bool, error) {
	b, err := readBundle(dir)
	if err != nil {
		return false, err
	}
	return len(b.spec.ToolkitHooks()) > 0, nil
}
