package requirement

import (
	"fmt"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
)

var tesla = Host{CUDA: "12.4", Driver: "535.104.05", GPUs: []GPU{{Arch: "8.0", Brand: "tesla"}}}

func TestExpressions(t *testing.T) {
	const unmet, malformed = "unsatisfied condition", "malformed term"
	for _, c := range []struct {
		claim, complaint string
		expressions      []string
	}{
		{"an expression without terms is met", "", []string{"", " , ,"}},
		{"versions compare number by number", "", []string{"cuda>=12.4", "CUDA<=12.4.0", "cuda=12.4", "cuda>12", "cuda!=12", "cuda<12.10", "driver=535.104.5", "arch>=7.5"}},
		{"a false comparison is unmet", unmet, []string{"cuda>=12.10", "cuda>12.4", "cuda<12.4", "cuda!=12.4", "driver=535", "arch>=8.6"}},
		{"brands ignore case", "", []string{"brand=TESLA", "brand!=geforce"}},
		{"another brand is unmet", unmet, []string{"brand=geforce", "brand!=tesla"}},
		{"one alternative is enough", "", []string{"driver>=535,driver<536", "cuda>=99 brand=tesla,driver>=535"}},
		{"an alternative needs all its terms", unmet, []string{"cuda>=99 brand=tesla,driver>=536", "cuda>=99 ,"}},
		{"nothing is read after an alternative that is met", "", []string{"cuda>=1 nonsense"}},
		{"an alternative ends at its first unmet term", unmet, []string{"cuda>=99,nonsense"}},
		{"a malformed term is an error", malformed, []string{"cuda>=99 nonsense", "cuda>=", "cuda>=12.", "cuda=>1", "cuda==12.4", "os=1", "brand>a", "cuda>=-1"}},
		{"the length is limited", "over the limit", []string{strings.Repeat("cuda>=99 ", 10000)}},
	} {
		t.Run(c.claim, func(t *testing.T) {
			for _, expression := range c.expressions {
				err := Check(expression, tesla)
				if c.complaint == "" {
					require.NoError(t, err, expression)
				} else {
					require.ErrorContains(t, err, c.complaint, "%.80s", expression)
				}
			}
		})
	}
}

func TestEveryGPUMustPassAndNoGPUPassesTermsAboutGPUs(t *testing.T) {
	mixed := tesla
	mixed.GPUs = append([]GPU{{Arch: "6.1"}}, tesla.GPUs...)
	require.EqualError(t, Check("arch>=7 brand=grid", mixed), `unsatisfied condition: arch>=7, found cuda=12.4 driver=535.104.05 arch=6.1 brand=unknown`)
	require.NoError(t, Check("brand=tesla brand=unknown", mixed))

	none := Host{Driver: "535.1"}
	require.NoError(t, Check("arch>=99,brand=grid", none))
	require.ErrorContains(t, Check("cuda>=1", none), "found cuda=unknown")
}

func TestTheRequirementOfACUDA13Image(t *testing.T) {
	expression := []string{"cuda>=13.0"}
	for _, branch := range []int{535, 550, 565, 570, 575} {
		for brand := range strings.FieldsSeq("unknown grid tesla nvidia quadro quadrortx nvidiartx vapps vpc vcs vws cloudgaming") {
			expression = append(expression, fmt.Sprintf("brand=%s,driver>=%d,driver<%d", brand, branch, branch+1))
		}
	}
	require.NoError(t, Check(strings.Join(expression, " "), tesla))
	require.ErrorContains(t, Check(strings.Join(expression, " "), Host{CUDA: "12.4", Driver: "550.1", GPUs: []GPU{{Brand: "geforce"}}}), "condition: cuda>=13.0,")
}

func FuzzCheck(f *testing.F) {
	f.Add("cuda>=13.0 brand=tesla,driver>=535,driver<536")
	f.Add("arch!=8,,cuda<")
	f.Fuzz(func(t *testing.T, expression string) {
		if err := Check(expression, tesla); err != nil {
			require.NotContains(t, err.Error(), "\n")
		}
		if len(expression) < MaxLength/2 {
			require.NoError(t, Check("cuda>=12 "+expression, tesla), "an alternative that is met ends the evaluation")
		}
	})
}
