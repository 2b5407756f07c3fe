package deviceplugin

import (
	"cmp"
	"regexp"
	"strings"

	"nvshim/gpu/internal/device"
)

// addByName adds each device to the resource that the Config names for it.
func (o *offer) addByName(config Config, devices []device.Device) {
	for _, d := range devices {
		name := cmp.Or(config.resourceOf(d), GPUResource)
		o.resources[name] = append(o.resources[name], unit{Device: d, id: d.UUID(), healthy: o.WhyUnhealthy(d) == ""})
	}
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

func matchesWhole(pattern, text string) bool {
	matched, _ := regexp.MatchString("^"+strings.ReplaceAll(regexp.QuoteMeta(pattern), `\*`, ".*")+"$", text)
	return matched
}

// profileLabel spells a MIG profile with the characters that a resource name or label may have.
func profileLabel(profile string) string {
	return strings.NewReplacer("+", ".", ",", ".").Replace(profile)
}
