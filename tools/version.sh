#!/bin/sh
# Prints the library's version, whose one source is NABLA_VERSION.
sed -n 's/^#define NABLA_VERSION "\(.*\)"$/\1/p' "$(dirname "$0")/../src/core/config.hpp"
