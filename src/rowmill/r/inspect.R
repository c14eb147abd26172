# What the user's functions tell about the columns that they expect.

# The columns that the function reads as `d$name` or `d[["name"]]`, the models' predictors, and every other word of the
# user's functions.
names_used <- function() {
  values <- as.list(globalenv())
  predictors <- unlist(lapply(find_models(values, depth = 1L), get_predictors), use.names = FALSE)
  argument <- c(names(formals(user_function)), "d")[[1L]]
  read <- tryCatch(
    setdiff(fields_in(body(user_function), argument, FALSE), fields_in(body(user_function), argument, TRUE)),
    error = function(condition) NULL # A generated formula may be nested too deeply to walk.
  )
  list(text(read), text(predictors), text(deparse_user_code()))
}

deparse_user_code <- function() {
  functions <- c(if (!is_default_function()) user_function, Filter(is.function, as.list(globalenv())))
  paste(unlist(lapply(functions, deparse), use.names = FALSE), collapse = " ")
}

is_default_function <- function() isTRUE(attr(user_function, "is_default"))

fields_in <- function(code, argument, are_assigned, is_target = FALSE) {
  if (!is.call(code)) return(NULL)
  head <- if (is.name(code[[1L]])) as.character(code[[1L]]) else ""
  if (length(code) == 3L && head %in% c("$", "[[") && identical(code[[2L]], as.name(argument))) {
    return(if (is_target == are_assigned && (head == "$" || is.character(code[[3L]]))) as.character(code[[3L]]))
  }
  targets <- head %in% c("<-", "=") & seq_along(code) == 2L
  calls <- which(vapply(as.list(code), is.call, NA))
  unlist(lapply(calls, function(place) fields_in(code[[place]], argument, are_assigned, targets[[place]])))
}
