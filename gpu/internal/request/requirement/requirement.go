// Package requirement evaluates the NVIDIA_REQUIRE_* variables, with which an
// image says what hosts it runs on.
//
// In a value, a space means "or", and a comma, which binds tighter, "and". A term
// is a key, an operator and a value, as in driver>=535. A malformed term is an
// error only if evaluation reaches it.
package requirement

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"nvshim/gpu/internal/version"
)

// MaxLength bounds an expression. Those of CUDA's images have about 2,500 bytes.
const MaxLength = 64 << 10

// Host is what an expression is checked against. An empty version is unknown,
// and meets no term.
type Host struct {
	CUDA, Driver string
	// GPUs must each meet the expression. Without one, terms about them hold.
	GPUs []GPU
}

// GPU is what terms can ask about one GPU.
type GPU struct {
	Arch, Brand string
}

// Check returns nil if the host meets the expression.
func Check(expression string, host Host) error {
	if len(expression) > MaxLength {
		return fmt.Errorf("the requirement has %d bytes, over the limit of %d", len(expression), MaxLength)
	}
	if len(host.GPUs) == 0 {
		return subject{Host: host}.check(expression)
	}
	for _, gpu := range host.GPUs {
		if err := (subject{Host: host, gpu: &gpu}).check(expression); err != nil {
			return err
		}
	}
	return nil
}

type subject struct {
	Host
	gpu *GPU // nil if there is none
}

func (s subject) check(expression string) error {
	alternatives := slices.DeleteFunc(strings.Fields(expression), func(terms string) bool { return strings.Trim(terms, ",") == "" })
	if len(alternatives) == 0 {
		return nil
	}
	for _, alternative := range alternatives {
		if met, err := s.meetsAll(alternative); met || err != nil {
			return err
		}
	}
	// Scripts and people search for the first two words and the term after them.
	return fmt.Errorf("unsatisfied condition: %s, found %s", strings.Trim(fmt.Sprintf("%.200q", alternatives[0]), `"`), s)
}

func (s subject) String() string {
	found := fmt.Sprintf("cuda=%s driver=%s", cmp.Or(s.CUDA, "unknown"), s.Driver)
	if s.gpu != nil {
		found += fmt.Sprintf(" arch=%s brand=%s", cmp.Or(s.gpu.Arch, "unknown"), s.brand())
	}
	return found
}

func (s subject) brand() string {
	return cmp.Or(s.gpu.Brand, "unknown")
}

func (s subject) meetsAll(terms string) (bool, error) {
	for term := range strings.SplitSeq(terms, ",") {
		if term == "" {
			continue
		}
		met, problem := s.meets(term)
		if problem != "" {
			return false, fmt.Errorf("malformed term %.80q (%s)", term, problem)
		}
		if !met {
			return false, nil
		}
	}
	return true, nil
}

func (s subject) meets(term string) (met bool, problem string) {
	const operatorCharacters = "=!<>"
	keyEnd := strings.IndexAny(term, operatorCharacters)
	if keyEnd < 0 {
		return false, "it has no operator"
	}
	value := strings.TrimLeft(term[keyEnd:], operatorCharacters)
	key, operator := strings.ToLower(term[:keyEnd]), term[keyEnd:len(term)-len(value)]
	if !slices.Contains([]string{"=", "!=", "<", "<=", ">", ">="}, operator) {
		return false, "the operator is not one of = != < <= > >="
	}

	var found string
	switch key {
	case "brand":
		if value == "" || (operator != "=" && operator != "!=") {
			return false, "brand takes = or != and a name"
		}
		return s.gpu == nil || strings.EqualFold(s.brand(), value) == (operator == "="), ""
	case "cuda":
		found = s.CUDA
	case "driver":
		found = s.Driver
	case "arch":
		if s.gpu != nil {
			found = s.gpu.Arch
		}
	default:
		return false, "the key is not cuda, driver, arch or brand"
	}
	wanted, ok := version.Parse(value)
	if !ok {
		return false, "the value is not a version"
	}
	actual, known := version.Parse(found)
	if !known {
		return key == "arch" && s.gpu == nil, ""
	}
	return holds(operator, actual.Compare(wanted)), ""
}

func holds(operator string, order int) bool {
	switch {
	case order < 0:
		return operator[0] == '<' || operator == "!="
	case order > 0:
		return operator[0] == '>' || operator == "!="
	default:
		return strings.HasSuffix(operator, "=") && operator != "!="
	}
}
