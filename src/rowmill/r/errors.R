# Describing R's conditions, and telling an error in the job from one that a row caused.

describe <- function(condition) {
  call <- conditionCall(condition)
  caller <- if (is.call(call) && is.name(call[[1L]])) as.character(call[[1L]])
  is_ours <- is.null(caller) || caller %in% c("user_function", "FUN", "eval", "parse", "readRDS", "load")
  paste(paste0(trimws(conditionMessage(condition)), if (!is_ours) paste0(" (in ", caller, ")")), collapse = " ")
}

# The names of the functions that were running at the latest error, outermost first.
error_call_stack <- character()

describe_error <- function(condition) {
  stack <- error_call_stack
  error_call_stack <<- character()
  if (length(stack) > 12L) stack <- c(utils::head(stack, 4L), "...", utils::tail(stack, 7L))
  if (length(stack) < 2L) return(describe(condition))
  paste0(sub("\\.$", "", describe(condition)), ". R call stack: ", paste(stack, collapse = " > "))
}

# Only the name, since a call's arguments may hold data.
get_function_name <- function(call) {
  callee <- call[[1L]]
  is_qualified <- is.call(callee) && is.name(callee[[1L]]) && as.character(callee[[1L]]) %in% c("::", ":::", "$")
  if (is.name(callee) || is_qualified) substr(deparse(callee)[[1L]], 1L, 80L) else "<anonymous>"
}

# The part of `calls` that is the user's: after `with_jit`, and before the error is signalled.
get_user_call_stack <- function(calls) {
  names <- vapply(calls, get_function_name, "")
  start <- utils::tail(which(names == "with_jit"), 1L)
  if (!length(start)) return(character())
  names <- utils::head(names[-seq_len(start)], -1L)
  names <- names[cumsum(names %in% c("stop", ".handleSimpleError", "without_jit")) == 0L & names != "eval"]
  if (!is.null(label)) names[names == "user_function"] <- label
  rle(names)$values
}

# The values of the placeholders, if `message` is the R message `template` in the current language. Otherwise nothing.
parse_message <- function(message, template, domain = "R") {
  pattern <- gsub("%([0-9]\\$)?s", "\\\\E(.*)\\\\Q", gettext(template, domain = domain))
  regmatches(message, regexec(paste0("^\\Q", pattern, "\\E$"), message, perl = TRUE))[[1L]][-1L]
}

# Whether a name is missing for every row: it is not looked up by a value of the batch, nor assigned in some branch.
is_missing_for_all_rows <- function(name) {
  pattern <- paste0("(?<![\\w.])\\Q", name, "\\E(?![\\w.])")
  has_name <- function(column) (is.character(column) || is.factor(column)) && any(grepl(pattern, column, perl = TRUE))
  is_assigned <- grepl(paste0(pattern, " (<<?-|=) "), deparse_user_code(), perl = TRUE)
  !is_assigned && !any(vapply(input_columns, has_name, NA))
}

is_missing_definition <- function(condition) {
  message <- paste(conditionMessage(condition), collapse = " ")
  generic_and_class <- parse_message(message, "no applicable method for '%s' applied to an object of class \"%s\"")
  if (length(generic_and_class)) return(generic_and_class[[1L]] == "predict" && generic_and_class[[2L]] != "NULL")
  names <- c(
    parse_message(message, "could not find function \"%s\""),
    parse_message(message, "object '%s' not found"),
    parse_message(message, "'%s' is not an exported object from 'namespace:%s'", "R-base")
  )
  inherits(condition, "packageNotFoundError") || (length(names) && is_missing_for_all_rows(names[[1L]]))
}

# A calling handler, so it runs before the stack is unwound.
inspect_error <- function(condition) {
  error_call_stack <<- get_user_call_stack(sys.calls())
  if (length(input_columns) && is_missing_definition(condition)) {
    refuse_job(
      "R error: ", sub("\\.$", "", describe_error(condition)), ". No row is the cause: check for a missing ",
      "library() call in source= (--source), a missing column or a misspelt name."
    )
  }
}
