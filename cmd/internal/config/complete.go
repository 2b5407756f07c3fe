package config

import (
	"fmt"
	"maps"
	"os"
	"slices"
	"strconv"
	"strings"
)

// carriedMark is the comment after a line that Complete has added. The path of NVIDIA's file follows it.
const carriedMark = " # Carried over from "

// Complete validates text as our settings file. It returns text with a line added for each
// restriction in NVIDIA's files on this host whose key text does not set.
//
// NVIDIA's files go away with the toolkit, and that must not lift a restriction. So a line that
// Complete added to the present file at Path is kept once the file that it came from is missing.
func Complete(text string) (string, error) {
	return complete(text, Path, ToolkitPath, OperatorPath)
}

func complete(text, path string, toolkitPaths ...string) (string, error) {
	if _, err := parseOwn([]byte(text)); err != nil {
		return "", fmt.Errorf("the settings, %w", err)
	}
	ours := assignments([]byte(text))
	lines, err := restrictingLines(ours, path, toolkitPaths)
	if err != nil {
		return "", err
	}
	_, present, err := readFirst(path)
	if err != nil {
		return "", err
	}
	maps.Copy(lines, orphanedLines(string(present)))

	for _, key := range slices.Sorted(maps.Keys(lines)) {
		if ours.has(key) {
			continue
		}
		if text != "" && !strings.HasSuffix(text, "\n") {
			text += "\n"
		}
		text += lines[key] + "\n"
		if _, err := parseOwn([]byte(text)); err != nil {
			return "", fmt.Errorf("the settings with %q, %w", lines[key], err)
		}
	}
	return text, nil
}

// restrictingLines returns a line of our file, by its key, for each restriction in NVIDIA's files.
func restrictingLines(ours assignmentList, path string, toolkitPaths []string) (map[string]string, error) {
	lines := map[string]string{}
	strictest := defaults()
	for _, toolkitPath := range toolkitPaths {
		toolkit, text, _, err := readRestricting(ours, path, toolkitPath)
		if err != nil {
			return nil, err
		}
		strictest.restrict(toolkit.translate())
		// Only for these keys can two files restrict to different degrees.
		merged := map[string]string{"allowed_capabilities": tomlList(strictest.AllowedCapabilities), "imex_channels": strconv.Quote(strictest.IMEXChannels)}
		for _, r := range toolkit.setRestrictions(text) {
			value, isMerged := merged[r.ourKey]
			if !isMerged {
				value = r.ourValue
			}
			lines[r.ourKey] = r.ourKey + " = " + value + carriedMark + toolkitPath
		}
	}
	return lines, nil
}

// orphanedLines returns the lines, by their key, that were carried over from a file which cannot be found now.
func orphanedLines(settings string) map[string]string {
	lines := map[string]string{}
	for line := range strings.SplitSeq(settings, "\n") {
		assignment, source, isCarried := strings.Cut(line, carriedMark)
		key, _, _ := strings.Cut(assignment, " = ")
		if !isCarried || expectedValues()[key] == "" {
			continue
		}
		if _, err := os.Stat(source); err != nil {
			lines[key] = line
		}
	}
	return lines
}
