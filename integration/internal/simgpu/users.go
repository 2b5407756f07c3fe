package simgpu

import "os"

// CountInitsOfAllUsers makes Inits include the processes of ordinary users.
func CountInitsOfAllUsers() error {
	log, err := os.OpenFile(stateDir+"/inits", os.O_WRONLY|os.O_CREATE, 0o666)
	if err != nil {
		return err
	}
	defer log.Close()
	return log.Chmod(0o666)
}
