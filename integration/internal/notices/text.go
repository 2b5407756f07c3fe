package notices

import (
	"bytes"
	"fmt"
	"maps"
	"slices"
	"strings"
)

// Path is where the packages and the images keep the notices.
const Path = "/usr/share/doc/containerd-shim-nvidia/THIRD-PARTY-NOTICES.txt"

// Text returns the components' licences and notices as one document. Many modules have the same
// licence word for word, so a text that was printed before is only referred to.
func Text(components []Component) []byte {
	var text bytes.Buffer
	text.WriteString("containerd-shim-nvidia-v2 is distributed with the third-party software below.\n" +
		"\"" + StandardLibrary + "\" is Go's standard library and runtime.\n")
	rule := strings.Repeat("=", 80)
	printedAs := map[string]string{}
	for _, c := range components {
		fmt.Fprintf(&text, "\n%s\n%s %s\nSource: %s\n%[1]s\n", rule, c.Name, c.Version, c.Source)
		for _, name := range slices.Sorted(maps.Keys(c.Files)) {
			content := strings.Trim(c.Files[name], "\n")
			if earlier, printed := printedAs[content]; printed {
				content = "The text is the same as that of " + earlier + ", above."
			} else {
				printedAs[content] = name + " in " + c.Name
			}
			fmt.Fprintf(&text, "\n--- %s ---\n\n%s\n", name, content)
		}
	}
	return text.Bytes()
}
