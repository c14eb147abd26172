#!/bin/sh
# Installs R and the R packages that the tests need.
set -eu
. "$(dirname "$0")/apt.sh"

packages='c("Rserve", "bit64", "e1071", "gbm", "mgcv", "randomForest", "ranger", "rpart")'

Rscript -e "for (name in $packages) find.package(name)" >/dev/null 2>&1 ||
    apt_install "R with Rserve, bit64 and some model packages" \
        "install R, then run: Rscript -e 'install.packages($packages)'" \
        r-base-core r-cran-rserve r-cran-bit64 r-cran-e1071 r-cran-gbm r-cran-mgcv r-cran-randomforest \
        r-cran-ranger r-cran-rpart
