# Models: their predictors and training levels, and the `predict` methods that align a batch's factors with those.
#
# A batch holds only some of a column's values, and many packages use a factor's integer codes instead of its labels.
# The alignment is in `predict`, so it also covers a model that the function loads itself or a column that it derives.

# Finding the training levels ------------------------------------------------------------------------------------------

# The models among `values`, also in plain lists down to `depth`.
find_models <- function(values = as.list(globalenv()), depth = 2L) {
  find_in_value <- function(value) {
    if (is.data.frame(value) || is.function(value) || !(is.list(value) || isS4(value))) return(NULL)
    if (is.object(value)) return(list(value))
    if (depth > 1L && length(value) <= 100L) find_models(value, depth - 1L)
  }
  as.list(unlist(lapply(values, find_in_value), recursive = FALSE))
}

# The nested list element at the path `...`, or NULL. It neither dispatches nor matches partial names.
get_component <- function(value, ...) {
  for (name in c(...)) value <- if (is.list(value)) .subset2(value, name)
  value
}

get_terms <- function(model) {
  candidates <- list(get_component(model, "terms"), get_component(model, "Terms"), attr(attr(model, "frame"), "terms"))
  Find(function(candidate) inherits(candidate, "terms"), candidates)
}

get_predictors <- function(model) {
  terms <- get_terms(model)
  if (!is.null(terms)) return(all.vars(stats::delete.response(terms)))
  as.character(c(
    get_component(model, "forest", "independent.variable.names"),
    if (inherits(model, "randomForest")) rownames(as.matrix(model$importance)),
    if (inherits(model, "gbm")) model$var.names,
    if (inherits(model, "naiveBayes")) names(model$tables),
    if (inherits(model, "svm")) colnames(model$SV)
  ))
}

# The predictors that are factors in the training data frame, for a model that keeps it.
get_training_factors <- function(model) {
  frames <- Filter(is.data.frame, list(
    get_component(model, "model"), # lm, glm, gam
    get_component(model, "data"), # glm, partykit
    get_component(model, "trainingData"), # caret
    attr(model, "frame") # lme4
  ))
  factors <- Filter(is.factor, unlist(lapply(frames, as.list), recursive = FALSE))
  factors[names(factors) %in% get_predictors(model)]
}

# The class that the predictor `name` had in the training data, or "" if the model does not record it.
get_training_class <- function(model, name) {
  classes <- attr(get_terms(model), "dataClasses")
  if (name %in% names(classes)) return(classes[[name]])
  factors <- get_training_factors(model)
  if (name %in% names(factors)) class(factors[[name]])[[1L]] else ""
}

categorical_classes <- c("factor", "ordered", "character")

set_names_if_parallel <- function(values, names) if (length(values) == length(names)) stats::setNames(values, names)

# The levels of each categorical predictor that the model records, by name.
get_training_levels <- function(model) {
  forest <- get_component(model, "forest")
  levels <- c(
    get_component(model, "xlevels"), # lm and most others with a formula
    attr(model, "xlevels"), # rpart, tree
    get_component(forest, "xlevels"), # randomForest
    set_names_if_parallel(get_component(forest, "covariate.levels"), get_predictors(model)), # ranger
    if (inherits(model, "gbm")) set_names_if_parallel(model$var.levels, model$var.names),
    if (inherits(model, "naiveBayes")) Filter(Negate(is_logical_levels), lapply(model$tables, colnames)),
    if (inherits(model, "svm")) get_svm_levels(model),
    lapply(get_training_factors(model), levels)
  )
  if (!is.list(levels) || is.null(names(levels))) return(list())
  levels <- Filter(is.character, levels)
  levels[!duplicated(names(levels))]
}

is_logical_levels <- function(levels) identical(levels, c("FALSE", "TRUE"))

# svm keeps only the column names of its model matrix, after `make.names`. Returns what follows each factor's name in
# them. A model with interactions or with colliding names gives nothing, since its names are ambiguous.
get_svm_suffixes <- function(model) {
  terms <- get_terms(model)
  columns <- colnames(model$SV)
  if (is.null(terms) || any(attr(terms, "order") > 1L)) return(list())
  if (any(grepl("\\.[0-9]+$", columns) & sub("\\.[0-9]+$", "", columns) %in% columns)) return(list())
  labels <- attr(terms, "term.labels")
  names <- gsub("^`|`$", "", labels)
  is_factor <- vapply(names, get_training_class, "", model = model) %in% c(categorical_classes, "logical")
  prefixes <- make.names(labels)
  find_term <- function(column) {
    matches <- startsWith(column, prefixes) & (is_factor | column == prefixes)
    if (any(matches)) which.max(nchar(prefixes) * matches) else 0L
  }
  term_indices <- vapply(columns, find_term, 0L)
  get_suffixes <- function(index) substring(columns[term_indices == index], nchar(prefixes[[index]]) + 1L)
  stats::setNames(lapply(which(is_factor), get_suffixes), names[is_factor])
}

to_svm_suffix <- function(labels) substring(make.names(paste0("X", labels)), 2L)

# The model matrix has no intercept, so only the first factor has a column for every level.
get_svm_levels <- function(model) Filter(Negate(is_logical_levels), utils::head(get_svm_suffixes(model), 1L))

# For each categorical predictor of the loaded models: its name, its levels and whether it is to be sent as a factor.
model_levels <- function() {
  describe_levels <- function(model) {
    levels <- get_training_levels(model)
    .mapply(list, list(text(names(levels)), lapply(unname(levels), text)), list(inherits(model, "randomForest")))
  }
  as.list(unlist(lapply(unname(find_models()), describe_levels), recursive = FALSE))
}

# Aligning a batch -----------------------------------------------------------------------------------------------------

# `column` as a factor with exactly `levels`. With `allows_new_levels`, any other label becomes NA.
apply_levels <- function(column, name, levels, is_ordered, allows_new_levels = FALSE, to_label = identity) {
  values <- unique(column)
  codes <- match(ifelse(is.na(values), NA_character_, to_label(as.character(values))), levels)
  if (is.numeric(values)) {
    numeric_codes <- match(values, suppressWarnings(as.numeric(levels)), incomparables = NA)
    codes <- ifelse(is.na(codes), numeric_codes, codes)
  }
  is_new <- is.na(codes) & !is.na(values)
  if (any(is_new) && (!allows_new_levels || is.numeric(values))) {
    refuse("the factor '", name, "' has the new level '", values[is_new][[1L]], "', which the model was not trained on")
  }
  structure(as.integer(codes)[match(column, values)], levels = levels, class = c(if (is_ordered) "ordered", "factor"))
}

refuse_without_levels <- function(model, name, finding) {
  package <- sub("\\..*", "", class(model)[[1L]])
  refuse_job(
    "The ", package, " model gets the column '", name, "' ", finding, ", and records no complete levels for it, so ",
    "the factor codes would differ from those in training. Pass all levels of the training data, in the order of ",
    "their factor (sorted, for text), with levels= (--levels). If the model was trained on numbers, give the column ",
    "the type numeric with types= (--r-types)."
  )
}

# The thresholds of a forest's splits on the predictor `name`.
get_split_values <- function(model, name) {
  forest <- model$forest
  index <- match(name, if (inherits(model, "ranger")) forest$independent.variable.names else names(forest$xlevels))
  if (!inherits(model, "ranger")) return(forest$xbestsplit[which(forest$bestvar == index)])
  is_split <- unlist(lapply(forest$child.nodeIDs, `[[`, 1L)) > 0
  unlist(forest$split.values)[is_split & unlist(forest$split.varIDs) == index - 1L]
}

# If a forest's splits on `name` fit the codes 1, 2, ... of a factor, an upper bound for those codes. Otherwise NA.
estimate_max_code <- function(model, name) {
  splits <- unique(get_split_values(model, name))
  if (!length(splits) || any(splits * 2 != round(splits * 2)) || min(splits) < 1.5 || min(splits) > 2) return(NA)
  max_code <- ceiling(max(splits))
  splits_every_boundary <- sum(splits != round(splits)) == max_code - 1
  if (splits_every_boundary) max_code else 2 * max_code
}

# A forest without a record of its training classes cannot tell digit labels from numbers, but its splits often can.
require_numbers_in_forest <- function(profile, column, name) {
  if (is.null(profile$max_codes[[name]])) profile$max_codes[[name]] <- estimate_max_code(profile$model, name)
  max_code <- profile$max_codes[[name]]
  if (is.na(max_code)) return()
  if (any(column < 1 | column > max_code, na.rm = TRUE)) {
    refuse_without_levels(profile$model, name, "as numbers outside the range 1, 2, ... that it was trained on")
  }
  note("R", paste0(
    "the forest does not record whether '", name, "' was a factor, and gets it as numbers. Confirm that with types= ",
    "(--r-types), or pass levels= (--levels)."
  ))
}

# For a predictor whose levels the model does not record. A factor's levels must then be those of the training data.
require_training_codes <- function(profile, column, name) {
  model <- profile$model
  training_class <- get_training_class(model, name)
  input_kind <- if (name %in% names(input_kinds)) input_kinds[[name]] else "derived"
  if (is.character(column)) refuse_without_levels(model, name, "as text")
  if (isTRUE(attr(column, "has_batch_levels"))) refuse_without_levels(model, name, "with the levels of one batch")
  if (is.factor(column)) {
    if (inherits(model, "svm")) return(align_svm_contrasts(model, column, name, training_class))
    needs_order <- inherits(model, "randomForest") && input_kind == "declared_levels" && training_class != "numeric"
    return(if (needs_order) mark_as_ordered(column) else column)
  }
  if (!is.numeric(column)) return(column)
  was_factor <- training_class %in% categorical_classes ||
    isFALSE(get_component(model, "forest", "is.ordered")[match(name, profile$predictors)])
  if (was_factor && (inherits(model, "svm") || input_kind %in% c("inferred_number", "derived"))) {
    refuse_without_levels(model, name, "as numbers although it was a factor")
  }
  records_classes <- nzchar(training_class) || !is.null(get_component(model, "forest", "covariate.levels"))
  if (!records_classes && input_kind == "inferred_number" && inherits(model, c("ranger", "randomForest"))) {
    require_numbers_in_forest(profile, column, name)
  }
  column
}

mark_as_ordered <- function(column) `class<-`(column, c("ordered", "factor"))

# Treatment contrasts name every level but the first, which fixes the order of a complete set of levels.
align_svm_contrasts <- function(model, column, name, training_class) {
  if (training_class == "ordered") return(mark_as_ordered(column))
  indices <- match(get_svm_suffixes(model)[[name]], to_svm_suffix(levels(column)))
  if (anyNA(indices) || length(indices) != nlevels(column) - 1L) return(column)
  factor(column, c(levels(column)[-indices], levels(column)[indices]), ordered = FALSE)
}

# What `align_factors` needs of recently used models. `identical` returns at once for the same object.
cached_profiles <- list()

get_profile <- function(model) {
  profile <- Find(function(cached) identical(cached$model, model), cached_profiles)
  if (!is.null(profile)) return(profile)
  profile <- list2env(list(
    model = model,
    predictors = get_predictors(model),
    levels = get_training_levels(model),
    max_codes = list()
  ))
  cached_profiles <<- utils::head(c(profile, cached_profiles), 4L)
  profile
}

align_factors <- function(model, data) {
  if (inherits(model, c("randomForest", "ranger"))) expects_random_results <<- TRUE # They break ties at random.
  if (!is.list(data)) return(data)
  profile <- get_profile(model)
  # These match labels themselves, and check the class of each column.
  matches_labels <- inherits(model, c("lm", "rpart"))
  for (name in intersect(profile$predictors, names(data))) {
    column <- data[[name]]
    levels <- profile$levels[[name]]
    if (!is.atomic(column) || !is.null(dim(column))) next
    if (is.null(levels)) {
      if (!matches_labels && !all(is.na(column))) data[[name]] <- require_training_codes(profile, column, name)
    } else if (!inherits(model, "lm") || is.numeric(column) || is.null(model$xlevels[[name]])) {
      data[[name]] <- apply_levels(
        column, name, levels,
        is_ordered = get_training_class(model, name) == "ordered" && !inherits(model, "randomForest"),
        allows_new_levels = inherits(model, c("gbm", "naiveBayes")), # They score a new level as a missing value.
        to_label = if (inherits(model, "svm")) to_svm_suffix else identity
      )
    }
  }
  data
}

# Wrapping the `predict` methods ---------------------------------------------------------------------------------------

# The classes whose method is wrapped, by package.
aligned_classes <- list(
  stats = c("lm", "glm"),
  e1071 = c("naiveBayes", "svm"),
  gbm = "gbm",
  randomForest = "randomForest",
  ranger = "ranger",
  rpart = "rpart"
)

# The wrapper has the name of the method's second parameter, which is `newdata` or `data`, for named arguments.
wrap_predict_method <- function(class, package) {
  method_name <- paste0("predict.", class)
  namespace <- asNamespace(package)
  data <- as.name(names(formals(namespace[[method_name]]))[[2L]])
  parameters <- stats::setNames(alist(, , ), c("object", as.character(data), "..."))
  body <- bquote({
    if (missing(.(data))) return(.(as.name(method_name))(object, ...))
    .(data) <- without_jit(align_factors(object, .(data)))
    .(as.name(method_name))(object, .(data), ...)
  })
  original <- list2env(mget(method_name, namespace), parent = runtime)
  wrapper <- as.function(c(parameters, body), original)
  registerS3method("predict", class, wrapper, asNamespace("stats"))
  if (package != "stats") { # A script may call an exported method, such as predict.gbm, by its name.
    unlockBinding(method_name, namespace)
    assign(method_name, wrapper, namespace)
    lockBinding(method_name, namespace)
  }
}

wrap_predict_methods <- function() {
  wrap_package <- function(package, ...) lapply(aligned_classes[[package]], wrap_predict_method, package)
  for (package in names(aligned_classes)) {
    if (isNamespaceLoaded(package)) wrap_package(package) else setHook(packageEvent(package, "onLoad"), wrap_package)
  }
}

# The default function -------------------------------------------------------------------------------------------------

# The packages of model classes that are not named after their package.
class_packages <- c(
  coxph = "survival", gam = "mgcv", ksvm = "kernlab", lda = "MASS", multinom = "nnet", naiveBayes = "e1071",
  party = "partykit", polr = "MASS", qda = "MASS", survreg = "survival", svm = "e1071", train = "caret"
)

load_model_package <- function(model) {
  classes <- class(model)
  for (package in ifelse(classes %in% names(class_packages), class_packages[classes], classes)) {
    if (grepl("^[[:alpha:]][[:alnum:].]+$", package)) requireNamespace(package, quietly = TRUE)
  }
}

require_predictors <- function(model, data) {
  environment <- environment(get_terms(model))
  for (name in setdiff(get_predictors(model), names(data))) {
    if (is.null(environment) || is.function(get0(name, environment, ifnotfound = identity))) {
      refuse_job("The model needs the column '", name, "', but gets only: ", toString(names(data)), ".")
    }
  }
}

# Makes `predict` on the one loaded model the user's function. The values named `argument_names` are its arguments.
define_predict <- function(argument_names) {
  values <- as.list(globalenv())
  models <- find_models(values[setdiff(names(values), argument_names)], depth = 1L)
  if (length(models) != 1L) {
    found <- if (length(models)) paste0("there are several: ", toString(sort(names(models)))) else "there is none"
    refuse_job("Without a function, load= (--load) must give exactly one model, but ", found, ". Name a function.")
  }
  model <- models[[1L]]
  load_model_package(model)
  # svm drops a row for an NA in any column, and without a formula it and gbm take columns by position.
  selected_columns <- if (inherits(model, c("svm", "gbm"))) get_predictors(model)
  prediction_call <- as.call(c(quote(predict), quote(model), quote(data), values[argument_names]))
  predict <- if (isS4(model) && methods::isGeneric("predict")) methods::getGeneric("predict") else stats::predict
  user_function <<- function(data) {
    require_predictors(model, data)
    if (length(selected_columns)) data <- data[selected_columns]
    prediction <- eval(prediction_call)
    if (!inherits(prediction, "ranger.prediction")) return(prediction)
    if (is.null(prediction$survival)) prediction$predictions else prediction$survival
  }
  attr(user_function, "is_default") <<- TRUE
  NULL
}
