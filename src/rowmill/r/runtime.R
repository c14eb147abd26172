# rowmill's side of each R process. Its parent is the base environment, so no name of the user's can mask what it calls.
# The other R files share its environment.

# Compiling these functions would cost each process more than it saves, so R's compiler is on for the user's code only.
jit_level <- compiler::enableJIT(0L)

with_jit <- function(value) {
  compiler::enableJIT(jit_level)
  on.exit(jit_level <<- compiler::enableJIT(0L))
  value
}

without_jit <- function(value) {
  level <- compiler::enableJIT(0L)
  on.exit(compiler::enableJIT(level))
  value
}

# Calling the user's function ------------------------------------------------------------------------------------------

# A result: its length, the names of its columns and the packed columns, with NULL for one that is as it was given.
# The name NA stands for the function's own. Then the error for each record that failed and NA for the others, or NULL.
# Last, whether its row names show another order.
result <- function(rows, names, columns, errors = NULL, shuffled = FALSE) {
  list(as.double(rows), text(names), plain(columns), errors, shuffled)
}

is_shuffled <- function(frame) {
  if (.row_names_info(frame) <= 0L) return(FALSE)
  places <- suppressWarnings(as.integer(attr(frame, "row.names")))
  !anyNA(places) && is.unsorted(places) && identical(sort(places), seq_along(places))
}

# For each column of the current call, by name, how its type was chosen. `InputKind` in call.py lists the values.
input_kinds <- character()
input_columns <- list()

unpack_input <- function(names, columns, kinds, per_row) {
  columns <- unpack_named(names, columns, per_row)
  for (index in which(kinds == "batch_levels")) attr(columns[[index]], "has_batch_levels") <- TRUE
  for (index in which(kinds == "ordered")) columns[[index]] <- mark_as_ordered(columns[[index]])
  input_kinds <<- `names<-`(kinds, names)
  input_columns <<- columns
  columns
}

call_on_batch <- function(names, columns, kinds, rows, goes_on) {
  given <- unpack_input(names, columns, kinds, FALSE)
  frame <- as_frame(given, rows)
  value <- with_jit(user_function(frame))
  if (is.matrix(value) && ncol(value) > 1L) {
    labels <- if (is.null(colnames(value))) seq_len(ncol(value)) else colnames(value)
    value <- as.data.frame(unname(unclass(value)))
    names(value) <- paste(label, labels, sep = "_")
  }
  if (is_record(value) && !has_one_item_per_row(value, frame)) value <- recycle_to_frame(value)
  if (!is.data.frame(value)) return(result(NROW(value), NA, list(pack(value))))
  packed <- .mapply(pack_unless_given, list(plain(value), match(names(value), names)), list(given))
  result(nrow(value), names(value), packed, shuffled = is_shuffled(value))
}

# A call for verification. It draws other random numbers, and leaves the user's random stream as it was.
call_on_sample <- function(...) {
  seed <- get_random_seed()
  on.exit(set_random_seed(seed))
  set_random_seed(NULL)
  call_on_batch(...)
}

# The names of the last named list that was found to hold columns.
known_column_names <- NULL

# Whether a named list has an item for each row, as from `Map` or `sapply`, instead of one for each column. If its
# length fits both, the function is called with one more row: a list of columns then keeps its names.
has_one_item_per_row <- function(value, frame) {
  row_count <- nrow(frame)
  item_names <- names(value)
  if (length(value) != row_count) return(FALSE)
  if (identical(item_names, row.names(frame)) || any(vapply(frame, identical, NA, item_names))) return(TRUE)
  if (identical(item_names, known_column_names)) return(FALSE)
  longer_frame <- `row.names<-`(frame[c(seq_len(row_count), 1L), , drop = FALSE], NULL)
  longer_value <- tryCatch(with_jit(user_function(longer_frame)), error = function(condition) value)
  if (!identical(names(longer_value), item_names)) return(TRUE)
  known_column_names <<- item_names
  FALSE
}

# As in `data.frame`, a single value is repeated for every row.
recycle_to_frame <- function(columns) {
  sizes <- vapply(columns, NROW, 0L)
  row_count <- c(sizes[sizes != 1L], 1L)[[1L]]
  if (!all(sizes %in% c(1L, row_count))) {
    refuse("the function returned a list whose items differ in length: ", toString(paste(names(columns), sizes)))
  }
  repeat_value <- function(value) {
    if (length(dim(value)) == 2L) value[rep(1L, row_count), , drop = FALSE] else rep(value, row_count)
  }
  columns <- unclass(columns)
  columns[sizes != row_count] <- lapply(columns[sizes != row_count], repeat_value)
  as_frame(columns, row_count)
}

pack_unless_given <- function(column, place, given) if (is.na(place) || !identical(column, given[[place]])) pack(column)

# Each record is called once, and an error costs one more `tryCatch`. Unless the run goes on, the first error ends it.
call_on_each <- function(records, goes_on) {
  values <- vector("list", length(records))
  errors <- rep(NA_character_, length(records))
  place <- 0L
  while (place < length(records)) {
    tryCatch(
      withCallingHandlers(
        with_jit(while (place < length(records)) {
          place <- place + 1L
          values[place] <- list(user_function(records[[place]]))
        }),
        error = inspect_error
      ),
      error = function(condition) {
        errors[place] <<- on_error(condition)[[2L]]
        if (!goes_on || proc.time()[["elapsed"]] >= deadline) place <<- length(records)
      }
    )
  }
  list(values, if (!all(is.na(errors))) errors)
}

call_on_rows <- function(names, columns, kinds, rows, goes_on) {
  given <- unpack_input(names, columns, kinds, TRUE)
  records <- as_records(given, rows)
  outcome <- call_on_each(records, goes_on)
  values <- outcome[[1L]]
  if (!any(vapply(values, is.list, NA)) && any(lengths(values) > 0L)) {
    return(result(rows, NA, list(pack_cells(values, "cells")), outcome[[2L]]))
  }
  fields <- by_field(lapply(values, as_record), given)
  packed <- .mapply(pack_cells_unless_given, list(plain(fields), match(names(fields), names)), list(given))
  result(rows, replace(names(fields), names(fields) == own_name, NA), packed, outcome[[2L]])
}

own_name <- "__rowmill_result"

as_record <- function(value) {
  if (is.data.frame(value)) {
    if (nrow(value) != 1L) refuse("the function returned a data frame of ", nrow(value), " rows for one record")
    return(lapply(value, first_cell))
  }
  if (is_record(value)) return(unclass(value))
  if (is.null(value) || identical(value, list())) list() else `names<-`(list(value), own_name)
}

first_cell <- function(column) if (is.data.frame(column)) lapply(column, first_cell) else cells_of(column)[[1L]]

pack_cells_unless_given <- function(cells, place, given) {
  if (is.na(place) || !identical(cells, cells_of(given[[place]]))) pack_cells(cells, "cells")
}

# Setting up -----------------------------------------------------------------------------------------------------------

run_code <- function(code, name) {
  expressions <- parse(text = code, srcfile = name, keep.source = FALSE, encoding = "UTF-8")
  with_jit(eval(expressions, globalenv()))
  NULL
}

receive_bytes <- function(bytes) {
  connection <- file(received, "ab")
  on.exit(close(connection))
  writeBin(bytes, connection)
  NULL
}

load_received <- function(name) {
  on.exit(unlink(received))
  connection <- gzfile(received, "rb")
  start <- tryCatch(readBin(connection, "raw", 2L), finally = close(connection))
  if (identical(start, charToRaw("RD"))) load(received, globalenv()) else assign(name, readRDS(received), globalenv())
  NULL
}

assign_value <- function(name, value) {
  assign(name, unpack(value), globalenv())
  NULL
}

# NULL if there is such a function. Otherwise, the names of those that the user has defined.
find_function <- function(name) {
  parts <- strsplit(name, "::", fixed = TRUE)[[1L]]
  found <- if (is.null(user_function)) get0(name, globalenv(), mode = "function") else user_function
  if (is.null(found) && length(parts) == 2L) found <- match.fun(getExportedValue(parts[[1L]], parts[[2L]]))
  if (is.null(found)) return(text(names(Filter(is.function, as.list(globalenv())))))
  user_function <<- found
  label <<- parts[[length(parts)]]
  NULL
}

get_random_seed <- function() globalenv()[[".Random.seed"]]

# With NULL, R seeds itself from the clock and the process id at the next draw.
set_random_seed <- function(seed) {
  if (!is.null(seed)) return(assign(".Random.seed", seed, globalenv()))
  if (!is.null(get_random_seed())) rm(".Random.seed", envir = globalenv())
}

# TRUE once the setup has seeded the generator, or a model that breaks ties at random has been used.
expects_random_results <- FALSE

is_randomness_expected <- function() expects_random_results

# Called after the setup, which leaves every process with the same state if it seeds. `seed` is NULL for the first one.
start_random_stream <- function(seed) {
  if (!is.null(get_random_seed())) expects_random_results <<- TRUE
  if (!is.null(seed)) set.seed(seed)
  NULL
}

user_function <- label <- NULL
received <- tempfile(tmpdir = tempdir(check = TRUE))

# The one entry point --------------------------------------------------------------------------------------------------

said <- character()
deadline <- Inf

note <- function(kind, words) if (length(said) < 100L) said <<- union(said, paste0(kind, ": ", words))

on_warning <- function(condition) {
  if (getOption("warn", 0L) >= 2L) return()
  note("R warning", describe(condition))
  tryInvokeRestart("muffleWarning")
}

on_message <- function(condition) {
  note("R message", trimws(conditionMessage(condition)))
  tryInvokeRestart("muffleMessage")
}

on_error <- function(condition) list(NULL, text(describe_error(condition)))

# For a fault that is no row's. It is not of the class "error", so no handler of errors can take it.
refuse_job <- function(...) stop(structure(list(message = paste0(...)), class = c("rowmill_refusal", "condition")))

on_refusal <- function(condition) list(NULL, text(conditionMessage(condition)), TRUE)

# Scripts often call `closeAllConnections`, and R then gives the number to the next connection.
is_open <- function(connection) {
  connection %in% getAllConnections() &&
    identical(attr(getConnection(connection), "conn_id"), attr(connection, "conn_id"))
}

# Returns the action's value, its error or NULL, whether that refuses the job, and what it said. R's own time limit lets
# a shared Rserve end a call that rowmill has given up on.
respond <- function(action, seconds, arguments) {
  said <<- character()
  printed <- rawConnection(raw(), "w")
  sink(printed)
  sink(printed, type = "message")
  on.exit({
    setTimeLimit()
    input_columns <<- list()
    sink(type = "message")
    for (level in seq_len(sink.number())) sink()
    if (is_open(printed)) close(printed)
  })
  deadline <<- proc.time()[["elapsed"]] + seconds - 0.5
  setTimeLimit(elapsed = seconds)
  outcome <- tryCatch(
    withCallingHandlers(
      list(do.call(runtime[[action]], arguments), NULL),
      warning = on_warning,
      message = on_message,
      error = inspect_error
    ),
    error = on_error,
    rowmill_refusal = on_refusal
  )
  output <- if (is_open(printed)) rawConnectionValue(printed) else raw()
  list(outcome[[1L]], outcome[[2L]], length(outcome) > 2L, text(said), output)
}

runtime <- environment()
if (!l10n_info()[["UTF-8"]]) Find(nzchar, lapply(c("C.UTF-8", "en_US.UTF-8"), Sys.setlocale, category = "LC_CTYPE"))
wrap_predict_methods()
set_random_seed(NULL)
attach(list(.rowmill = respond), name = "rowmill")
NULL
