package deviceplugin

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"nvshim/gpu/internal/device"
	"nvshim/internal/problem"
)

// addByName adds each device to the resource that the Config names for it.
//
// A pattern that matches nothing here may be meant for other nodes, or it may be mistyped. The
// difference matters only for a device that no pattern matches, which would go to any pod that
// asks for nvidia.com/gpu. Such a device is not offered while a pattern may be mistyped.
func (o *offer) addByName(config Config, devices []device.Device) {
	var models, profiles []string
	for _, d := range device.All(o.GPUs) {
		if d.MIG == nil {
			models = append(models, d.GPU.Model)
		} else {
			profiles = append(profiles, d.MIG.Profile)
		}
	}
	suspectGPU := o.unmatched(config.GPUNames, models, Naming.matchesModel)
	// MIG devices come and go, so a pattern that could match one is not taken for a mistake.
	suspectMIG := slices.DeleteFunc(o.unmatched(config.MIGNames, profiles, Naming.matchesProfile), Naming.fitsAnyProfile)
	if len(o.Unidentified()) > 0 {
		// The model of a GPU that does not answer is unknown, so an unmatched pattern may be meant
		// for that GPU. Keep offering the node's other devices.
		suspectGPU, suspectMIG = nil, nil
	}

	for _, d := range devices {
		name := config.resourceOf(d)
		suspects, text := suspectGPU, d.GPU.Model
		if d.MIG != nil && len(suspectMIG) > 0 {
			suspects, text = suspectMIG, d.MIG.Profile
		}
		if name != "" || len(suspects) == 0 {
			name = cmp.Or(name, GPUResource)
			o.resources[name] = append(o.resources[name], unit{Device: d, id: d.UUID(), healthy: o.WhyUnhealthy(d) == ""})
			continue
		}
		refusal := problem.Causef("%s, so the devices that are %q are not offered", suspects[0].noMatch(), text).
			Remedyf(`correct the pattern, or end resources.gpus with {pattern: "*", name: gpu} to offer them as %s`, GPUResource)
		o.refuse(refusal)
	}
}

// unmatched warns of each pattern that matches none of the texts, and returns those patterns.
func (o *offer) unmatched(namings []Naming, texts []string, matches func(Naming, string) bool) []Naming {
	var unmatched []Naming
	for _, naming := range namings {
		if !slices.ContainsFunc(texts, func(text string) bool { return matches(naming, text) }) {
			o.warn("%s", naming.noMatch())
			unmatched = append(unmatched, naming)
		}
	}
	return unmatched
}

func (n Naming) noMatch() string {
	return fmt.Sprintf("%s: %q matches no device of this node", cmp.Or(n.Source, "a pattern"), n.Pattern)
}

// resourceOf returns "" if neither a pattern nor the MIG strategy gives the device a name.
func (c Config) resourceOf(d device.Device) string {
	if d.MIG != nil {
		for _, naming := range c.MIGNames {
			if naming.matchesProfile(d.MIG.Profile) {
				return naming.Name
			}
		}
		if c.MIGStrategy == MIGMixed {
			return resourcePrefix + "mig-" + profileLabel(d.MIG.Profile)
		}
	}
	for _, naming := range c.GPUNames {
		if naming.matchesModel(d.GPU.Model) {
			return naming.Name
		}
	}
	return ""
}

// matchesModel reports whether the pattern matches any part of the model's name.
func (n Naming) matchesModel(model string) bool {
	return matchesWhole("*"+n.Pattern+"*", model)
}

// matchesProfile needs the whole profile to match, because 1g.5gb is part of 1g.5gb+me.
func (n Naming) matchesProfile(profile string) bool {
	return matchesWhole(n.Pattern, profile)
}

// fitsAnyProfile reports whether the pattern could match a MIG profile on some GPU. It tries each
// form that a profile can have, and lets a number in the pattern stand for any number.
func (n Naming) fitsAnyProfile() bool {
	pattern := regexp.MustCompile(`\d+`).ReplaceAllString(n.Pattern, "1")
	for _, form := range []string{"1g.1gb", "1g.11gb", "1c.1g.1gb"} {
		for _, suffix := range []string{"", "+me", "+me.all", "-me", "+gfx"} {
			if matchesWhole(pattern, form+suffix) {
				return true
			}
		}
	}
	return false
}

func matchesWhole(pattern, text string) bool {
	matched, _ := regexp.MatchString("(?i)^"+strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")+"$", text)
	return matched
}

// profileLabel spells a MIG profile with the characters that a resource name or label may have.
func profileLabel(profile string) string {
	return strings.NewReplacer("+", ".", ",", ".").Replace(profile)
}
