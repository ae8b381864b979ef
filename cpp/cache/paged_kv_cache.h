// The cache object. It checks arguments and the order of calls, and keeps threads apart; the parts
// that it joins do the work. Its methods are defined by topic, in the files named below.
#pragma once

#include <tvm/ffi/object.h>

#include <condition_variable>
#include <list>
#include <map>
#include <mutex>
#include <set>
#include <string>

#include "cache/layer_use.h"
#include "cache/rope.h"
#include "cache/snapshot_header.h"
#include "cache/step.h"
#include "cache/token_io.h"
#include "support/fork.h"
#include "support/tensor.h"

namespace kvffi {

// Callers may use any 64-bit id. Sequences that kvffi holds for itself have hidden ones, which
// Clear leaves alone and no statistic counts but those of pages.
struct SeqId {
  SeqId(int64_t own_value) : value(own_value) {}  // NOLINT(google-explicit-constructor)

  int64_t value;
  bool hidden = false;

  auto operator<=>(const SeqId&) const = default;
};

class Retriever;

struct CacheStats {
  int64_t total_pages;
  int64_t free_pages;
  int64_t cached_pages;
  int64_t sequences;
  int64_t prefix_hits;
  int64_t reused_tokens;
  int64_t evictions;
};

// What a layer's attention is given. Rows cover the step's tokens, in the order of the batch.
struct AttentionCall {
  int64_t layer;
  double scale;
  TensorArg q;
  TensorArg out;
  std::optional<TensorArg> lse = {};
};

using Ints = std::span<const int64_t>;

// Whose rules a call follows. tvm_blocks.h says where they differ.
enum class Protocol : uint8_t { kKvffi, kTvm };

struct SaveOptions {
  // Tokens [first, second), without window or importance. By default, the sequence as it is.
  std::optional<std::pair<int64_t, int64_t>> range = {};
  std::optional<Ints> tokens = {};
  std::string_view salt = {};
};

class PagedKVCacheObj : public ffi::Object {
 public:
  // `local_rope`, if it has a mode, serves the layers that have a window of their own.
  PagedKVCacheObj(CacheConfig config, Rope rope, Rope local_rope = {});
  ~PagedKVCacheObj();

  const CacheConfig& config() const { return config_; }
  const Rope& rope() const { return rope_; }

  // paged_kv_cache.cc: sequences.
  int64_t AddSequence(SeqId id, std::optional<Ints> tokens = {}, std::string_view salt = "");
  void RemoveSequence(SeqId id);
  void Fork(SeqId parent, SeqId child, std::optional<int64_t> position,
            Protocol protocol = Protocol::kKvffi);
  void Pop(SeqId id, int64_t count, Protocol protocol = Protocol::kKvffi);
  void EnableWindow(SeqId id, int64_t size, int64_t sinks, Protocol protocol = Protocol::kKvffi);
  // Returns how many of `tokens` may be reused, whether they fill a page or not.
  int64_t Publish(SeqId id, Ints tokens, std::string_view salt);
  // False for a prompt whose keys the model rotates otherwise than the published ones.
  bool MayReuse(int64_t prompt_length);
  // Raises CacheFullError, and clears nothing, unless that leaves room for this many tokens.
  void Clear(int64_t room = 0);
  void Link(SeqId id, std::shared_ptr<SequenceLink> link);  // in the place of any other
  void Unlink(SeqId id, const SequenceLink* link);          // if the sequence still has that one
  SeqId NewHiddenId();
  bool Contains(SeqId id);
  int64_t Length(SeqId id);
  CacheStats Stats();
  std::string model_id();
  void set_model_id(std::string id);

  // tvm_protocol.cc: what TVM's cache would report, and the layer window that its hosts tell late.
  int64_t TvmAvailablePages();
  int64_t TvmTotalLength();
  // The layers that have a window use `assumed`, until TellLayerWindow is first called.
  void AwaitLayerWindow(int64_t assumed);
  void TellLayerWindow(SeqId id, int64_t size);

  // forward.cc: steps.
  // A caller that is sure to end or abort its step gives a `scope` that no other uses. Such a step
  // serves its own thread only, and no other scope replaces it. Without one, as in TVM's protocol,
  // any thread may run and end the step.
  void BeginForward(Ints ids, Ints lengths, std::optional<Ints> tree, int64_t scope = kNoScope);
  bool EndForward(int64_t scope = kNoScope);  // whether such a step was open
  void AbortForward(int64_t scope = kNoScope);
  void Commit(Ints ids, Ints leaves);
  ffi::Tensor QueryPositions();

  // layers.cc: one layer of the open step. An MLA cache takes no `v`.
  void Attention(const AttentionCall& call, const TensorArg& k, const std::optional<TensorArg>& v);
  // call.q is [tokens or more, query heads + 2 * KV heads, head_dim].
  void FusedAttention(const AttentionCall& call);
  void Append(int64_t layer, const TensorArg& k, const std::optional<TensorArg>& v);
  enum class Scope : uint8_t {
    kEarlier,  // the tokens before this step
    kAll,      // the step's own too, which the layer must have appended
    kAsTvm,    // kAll in a step that only decodes, once the layer has appended
  };
  // Over what the layer holds, which is left as it is. Only inline RoPE is applied.
  void CrossAttention(const AttentionCall& call, Scope scope);
  // Among the step's own tokens, with any heads and sizes. Only inline RoPE is applied.
  void SelfAttention(const AttentionCall& call, const TensorArg& k, const TensorArg& v);

  // contents.cc: keys and values as stored, as [layer, token, KV head, channel].
  std::pair<ffi::Tensor, ffi::Tensor> Read(SeqId id, int64_t begin, std::optional<int64_t> end);
  // Calls read(pages, seq), with the cache locked, once tokens [begin, end) can be read.
  void Inspect(SeqId id, int64_t begin, std::optional<int64_t> end,
               const std::function<void(const Pages&, const Sequence&)>& read);
  void Write(SeqId id, const TensorArg& k, const std::optional<TensorArg>& v);
  // Tokens that come from elsewhere, a layer at a time. Until FinishFill the sequence can only be
  // filled or removed. `write` gets the range to pass to WriteTokens.
  // The last `again` tokens that the sequence has are filled anew. A layer that comes in several
  // pieces is `done` with the last.
  void BeginFill(SeqId id, int64_t count, int64_t again = 0);
  void FillLayer(SeqId id, int64_t layer,
                 const std::function<void(const Pages&, const TokenRange&)>& write,
                 bool done = true);
  void FinishFill(SeqId id, int64_t exact_length = kNoLimit);

  // Float32 [layer, token, query head]; undefined if the sequence has none.
  ffi::Tensor Importance(SeqId id);
  void SetImportance(SeqId id, const std::optional<TensorArg>& importance);

  // Of the sequence's last token: the int32 [query head, page] places of the pages that it read in
  // a layer, and the float32 [layer, query head] share of the attention mass that those held.
  ffi::Tensor ChosenPages(SeqId id, int64_t layer);
  ffi::Tensor AttentionShare(SeqId id);

  // snapshots.cc. `open` is told the size, and returns where the bytes go.
  void Save(SeqId id, const SaveOptions& options, const std::function<Sink&(int64_t bytes)>& open);
  ffi::Tensor Encode(SeqId id, const SaveOptions& options);
  void Load(SeqId id, SnapshotReader& reader);  // as a new sequence
  // Appends a range that starts where the sequence ends, and holds `tokens` if they are given.
  void LoadMore(SeqId id, SnapshotReader& reader, std::optional<Ints> tokens,
                std::string_view salt);
  CacheIdentity identity();

  // What the layers above keep with a cache, such as the arguments that TVM made it with.
  ffi::Any attachment(const std::string& name);
  void set_attachment(const std::string& name, ffi::Any value);
  // The first of `count` numbers that no earlier call has had, until they run out at `limit`.
  int64_t TakeNumbers(int64_t count, int64_t limit);

  static constexpr bool _type_mutable = true;
  TVM_FFI_DECLARE_OBJECT_INFO_FINAL("kvffi.PagedKVCache", PagedKVCacheObj, ffi::Object);

 private:
  using Lock = std::unique_lock<std::mutex>;

  class Unlocked;

  static std::string Name(SeqId id);
  Sequence& Find(SeqId id);
  void CheckUnused(SeqId id) const;
  // Waits until no other thread's step, save or load has the sequence.
  Sequence& Await(Lock& lock, SeqId id);
  // As Await, for a call that only looks. It does not wait for a step that any thread may run.
  Sequence& Peek(Lock& lock, SeqId id);
  // As Await, then refuses a sequence that is in this thread's step or is being filled.
  Sequence& Claim(Lock& lock, SeqId id);
  static void CheckIdle(SeqId id, const Sequence& seq);
  static void CheckCommitted(SeqId id, const Sequence& seq);
  bool AnyInUseElsewhere(Ints ids);
  void Wait(Lock& lock);
  void ForgetOtherThreads();
  void Settle(Sequence& seq) { pages_.Settle(seq, std::ssize(sequences_)); }
  CacheIdentity Identity() const { return {config_, rope_, model_id_, late_window_}; }
  int64_t PublishPages(const Sequence& seq, Ints tokens, std::string_view salt);
  void MarkAllInexact();

  std::span<const Sequence* const> ListSequences(bool with_hidden, const Sequence* but = nullptr);
  int64_t WindowOf(int64_t layer) const;
  // Returns whether tokens were computed here that it makes wrong. `fitting` has this size already.
  bool ChangeLayerWindow(int64_t size, const Sequence* fitting = nullptr);
  void CheckUsable(SeqId id, const Sequence& seq) const;

  void CheckBatch(Ints ids, Ints lengths, std::optional<Ints> tree);
  void AwaitFills(Lock& lock, Ints ids);
  bool OwnsStep() const { return step_.open && step_.owner.lock() == ThisThread(); }
  void JoinStep(const char* what);  // raises unless a step is open that this thread may run
  void MarkStepInexact();
  void ZeroUnrunLayers(const Growth& growth);
  void UndoStep();
  void CloseStep();

  void CheckLayer(const char* what, int64_t layer);
  HeadRows CheckRows(const TensorArg& rows, int64_t heads, int64_t dim) const;
  AttentionJob JobFor(double scale, int64_t heads, int64_t k_dim, int64_t v_dim) const;
  AttentionJob CheckCall(const AttentionCall& call, int64_t heads, int64_t k_dim,
                         int64_t v_dim) const;
  HeadRows CheckValues(const std::optional<TensorArg>& v) const;
  Rope& RopeOf(int64_t layer);
  void AppendAndAttend(int64_t layer, AttentionJob job, HeadRows k, HeadRows v);
  void MarkAppended(int64_t layer);
  void AppendRows(int64_t layer, HeadRows k, HeadRows v, TokenRope rope);
  void AttendStored(int64_t layer, AttentionJob job, Step::Keys keys);

  void Decode(Lock& lock, Sequence& seq, SnapshotReader& reader, const SnapshotHeader& header,
              const CacheIdentity& checked);

  const CacheConfig config_;
  Rope rope_;
  Rope local_rope_;

  std::mutex mutex_;
  std::condition_variable released_;
  Pages pages_;
  std::map<SeqId, Sequence> sequences_;
  std::unique_ptr<Retriever> retriever_;  // null unless retrieval was asked for
  Step step_;
  LayerUse layer_use_;
  std::vector<int64_t> sorted_ids_;      // scratch
  std::vector<const Sequence*> listed_;  // scratch
  int64_t late_window_ = 0;              // as in CacheIdentity
  bool told_window_ = false;
  bool warned_of_window_ = false;
  bool warned_of_rollback_ = false;
  int64_t longest_published_ = 0;
  std::string model_id_;
  std::map<std::string, ffi::Any> attachments_;
  int64_t last_hidden_id_ = 0;
  int64_t next_number_ = 0;
  int64_t prefix_hits_ = 0;
  int64_t reused_tokens_ = 0;
  std::list<Growth> unlocked_;  // of the saves and loads under way; a save's has no tokens
  std::set<SeqId> loading_;     // the sequences that those loads have created
  ForkGuard fork_guard_{mutex_, [this] { ForgetOtherThreads(); }};
};

class PagedKVCache : public ffi::ObjectRef {
 public:
  explicit PagedKVCache(ffi::ObjectPtr<PagedKVCacheObj> object) : ObjectRef(std::move(object)) {}
  TVM_FFI_DEFINE_OBJECT_REF_METHODS_NOTNULLABLE(PagedKVCache, ffi::ObjectRef, PagedKVCacheObj);
};

// Every cache is made by this, so that kvffi.caches can list it.
PagedKVCache MakeCache(CacheConfig config, Rope rope, Rope local_rope = {});

}  // namespace kvffi
